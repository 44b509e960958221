"""Runs each contender on a topic of events, and checks what it wrote."""

import json
import math
import os
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .process import READY_SECONDS, Process
from .timing import Timing, follow
from .tools import HARNESS, WORK, Failed, harness, say

WARM_UP = 1 / 3


@dataclass(frozen=True)
class Input:
    topic: str
    events: int
    calls: int
    text_bytes: int = 0
    warm_up: float = WARM_UP


@dataclass(frozen=True)
class Counts:
    records: int
    bytes: int
    calls: int
    repeats: int


@contextmanager
def scratch() -> Iterator[str]:
    """A new prefix, whose topics are deleted afterwards."""
    prefix = f"bench-{secrets.token_hex(6)}"
    try:
        yield prefix
    finally:
        harness("delete", f"{prefix}.")


def create_events(prefix: str) -> str:
    harness("create", f"{prefix}.events", "message.timestamp.type=LogAppendTime")
    return f"{prefix}.events"


@contextmanager
def filled(kind: str, events: int, *options: str, warm_up: float = WARM_UP) -> Iterator[Input]:
    say(" ".join([f"filling a topic with {events:,} events: {kind}", *options]))
    with scratch() as prefix:
        topic = create_events(prefix)
        sent = harness("fill", topic, kind, f"--events={events}", *options)
        yield Input(topic, sent["events"], sent["calls"], sent["text_bytes"], warm_up)


@contextmanager
def outputs() -> Iterator[str]:
    """Topics as rotwatch would make them, except that compaction waits, so that all state is counted."""
    with scratch() as prefix:
        harness("create", f"{prefix}.reports")
        compacted = ["cleanup.policy=compact", "segment.bytes=67108864", "min.compaction.lag.ms=86400000"]
        harness("create", f"{prefix}.state", *compacted)
        yield prefix


def count(topic: str, *options: str) -> Counts:
    return Counts(**harness("count", topic, *options))


def check_reports(name: str, prefix: str, calls: int) -> Counts:
    found = count(f"{prefix}.reports", "--reports")
    if found.calls != calls or found.repeats:
        raise Failed(f"{name} reported {found.calls} of {calls} calls, with {found.repeats} repeats")
    return found


class Rotwatch(Process):
    def __init__(self, binary: str, prefix: str, role: str, **settings: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if name != "ROTWATCH_CLICKHOUSE__URL"}
        env |= {f"ROTWATCH_{name.upper()}": value for name, value in settings.items()}
        env |= {"ROTWATCH_KAFKA__PREFIX": prefix, "HF_HUB_OFFLINE": "1"}
        super().__init__("rotwatch", [binary, "serve", "--roles", role, "--listen", self.address], env)

    def await_ready(self, sessions: int = 0) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + READY_SECONDS
        while time.monotonic() < deadline:
            self.check()
            try:
                with direct.open(f"http://{self.address}/readyz", timeout=10) as answer:
                    if sum(part["sessions"] for part in json.load(answer)["parts"]) >= sessions:
                        return
            except OSError:
                pass  # It isn't listening yet, or it answers 503.
            time.sleep(0.05)
        raise Failed(f"rotwatch wasn't ready with {sessions} sessions in {READY_SECONDS} seconds")


def check_rotwatch(prefix: str, calls: int) -> Counts:
    if refused := count(f"{prefix}.dead-letters").records:
        raise Failed(f"rotwatch refused {refused} events")
    return check_reports("rotwatch", prefix, calls)


def rotwatch(binary: str, source: Input, prefix: str, **settings: str) -> tuple[Timing, Counts]:
    with Rotwatch(binary, prefix, "score", kafka__topics__events=source.topic, **settings) as process:
        timing = follow(process, f"{prefix}.score", source.topic, source.events, source.warm_up)
    say(f"  rotwatch: {timing}")
    return timing, check_rotwatch(prefix, source.calls)


@contextmanager
def kafka_streams_process(
    class_path: str, events: str, prefix: str, heap_mib: int, *settings: str
) -> Iterator[Process]:
    java = [
        "java",
        f"-Xms{heap_mib}m",
        f"-Xmx{heap_mib}m",
        # On few cores, this collector takes the least CPU and memory.
        "-XX:+UseSerialGC",
        "-XX:+ExitOnOutOfMemoryError",
        # A compiler thread that ended would take its CPU time out of sight.
        "-XX:-UseDynamicNumberOfCompilerThreads",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        *("-cp", class_path, "peer.Main"),
        *(os.environ["ROTWATCH_KAFKA__BROKERS"], f"{prefix}.score", events, f"{prefix}.reports"),
    ]
    with (
        tempfile.TemporaryDirectory(dir=WORK) as state,
        Process("Kafka Streams", [*java, state, *settings]) as process,
    ):
        yield process


def kafka_streams(
    class_path: str, source: Input, prefix: str, heap_mib: int, cpu_limit: float = math.inf
) -> Timing:
    with kafka_streams_process(class_path, source.topic, prefix, heap_mib) as process:
        timing = follow(process, f"{prefix}.score", source.topic, source.events, source.warm_up, cpu_limit)
    say(f"  Kafka Streams, {heap_mib} MiB heap: {timing}")
    return timing


@contextmanager
def distant_brokers(round_trip_ms: int) -> Iterator[str]:
    """Addresses at which the brokers seem that far away."""
    command = [str(HARNESS), "proxy", f"--round-trip-ms={round_trip_ms}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            if not (addresses := proxy.stdout and proxy.stdout.readline()):
                raise Failed("the proxy didn't start")
            yield json.loads(addresses)
        finally:
            proxy.terminate()


def floor(source: Input, like: str, expected: dict[str, Counts]) -> Timing:
    with outputs() as prefix:
        with Process("the floor", [str(HARNESS), "floor", source.topic, like, prefix]) as process:
            timing = follow(process, f"{prefix}.score", source.topic, source.events, source.warm_up)
        say(f"  floor: {timing}")
        for kind, wanted in expected.items():
            found = count(f"{prefix}.{kind}")
            if (found.records, found.bytes) != (wanted.records, wanted.bytes):
                raise Failed(f"the floor's {kind} are {found}, and rotwatch's {wanted}")
    return timing
