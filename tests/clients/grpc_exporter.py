"""The Python SDK's gRPC exporters, sending all three signals to the daemon's own port."""

import os
import urllib.parse

import grpc
from opentelemetry.exporter.otlp.proto.grpc._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter as HttpMetricExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

URL = os.environ["WRITER"]
HEADERS = {"authorization": f"Bearer {os.environ['INGEST_TOKEN']}"}
TRACES = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


def export_call(tokens: int, compression: grpc.Compression) -> None:
    spans, tracers = InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    attributes = {"gen_ai.conversation.id": "over-grpc", "gen_ai.usage.input_tokens": tokens}
    # Larger than gRPC's usual limit of 4 MiB.
    tracers.get_tracer("test").start_span("chat", attributes=attributes | {"note": "x" * (5 << 20)}).end()
    exporter = OTLPSpanExporter(URL, headers=HEADERS, compression=compression, timeout=60)
    assert exporter.export(spans.get_finished_spans()).name == "SUCCESS"


def export_log() -> None:
    records, loggers = InMemoryLogRecordExporter(), LoggerProvider()
    loggers.add_log_record_processor(SimpleLogRecordProcessor(records))
    attributes = {"event.name": "api_request", "session.id": "over-grpc-log", "input_tokens": 700}
    loggers.get_logger("com.anthropic.claude_code.events").emit(
        body="claude_code.api_request", attributes=attributes
    )
    assert OTLPLogExporter(URL, headers=HEADERS).export(records.get_finished_logs()).name == "SUCCESS"


def export_metric() -> None:
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader])
    meters.get_meter("test").create_counter("calls").add(1)
    metrics = reader.get_metrics_data()
    assert OTLPMetricExporter(URL, headers=HEADERS).export(metrics).name == "SUCCESS"
    assert HttpMetricExporter(f"{URL}/v1/metrics", headers=HEADERS).export(metrics).name == "SUCCESS"


def refusal(message: bytes, headers: dict[str, str], compression: grpc.Compression) -> str:
    with grpc.insecure_channel(urllib.parse.urlsplit(URL).netloc, compression=compression) as channel:
        try:
            channel.unary_unary(TRACES)(message, metadata=list(headers.items()))
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
    return "OK"


export_call(100, grpc.Compression.NoCompression)
export_call(200, grpc.Compression.Gzip)
export_log()
export_metric()
for packing in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
    for sent, given, expected in [
        (b"", {}, "UNAUTHENTICATED: the token is missing"),
        (b"", HEADERS, "OK"),
        (b"nonsense", HEADERS, "INVALID_ARGUMENT: not OTLP"),
        (bytes(33 << 20), HEADERS, "RESOURCE_EXHAUSTED: a request may have at most 33554432 bytes"),
    ]:
        assert (found := refusal(sent, given, packing)).startswith(expected), found
