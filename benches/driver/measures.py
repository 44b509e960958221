"""Each measure adds its figures, one value for each round."""

import os
import statistics
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from . import contenders
from .advice import COMMIT_MS, rank, waits_ms
from .contenders import Input, Rotwatch, count, filled, outputs
from .timing import Timing
from .tools import Failed, build_peer, harness, say

RATE = 20_000
# Live traffic runs this long, and its first half is a warm-up.
LIVE_SECONDS = 30
ROUND_TRIP_MS = 40
# The peer computes what is usual, and needn't follow rotwatch through every rare turn of a session.
LEAST_AGREEMENT = 0.99
AMPLE_HEAP_MIB = 1024
HEAPS_MIB = [32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768]
# A heap is workable if the whole run takes at most this many times the CPU that an ample one does.
WORKABLE_SLOWDOWN = 2


@dataclass
class Bench:
    binary: str
    rounds: int
    scale: float
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.scale))

    def add(self, **figures: float) -> None:
        for name, value in figures.items():
            self.figures[name].append(value)

    def add_timing(self, name: str, timing: Timing) -> None:
        self.figures[f"{name}_events_per_cpu_second"].append(timing.per_cpu_second)
        self.figures[f"{name}_events_per_second"].append(timing.per_second)
        self.figures[f"{name}_peak_mb"].append(timing.peak_bytes / 1e6)

    def score(self, source: Input, **settings: str) -> Timing:
        with outputs() as prefix:
            return contenders.rotwatch(self.binary, source, prefix, **settings)[0]


def warm_up(bench: Bench) -> None:
    """For the broker, which has a just-in-time compiler too."""
    with filled("full", bench.scaled(150_000), warm_up=0) as source:
        bench.score(source)


def peer(bench: Bench) -> None:
    class_path = build_peer()
    with filled("calls", bench.scaled(900_000)) as source:
        ours: list[Timing] = []
        ample: list[float] = []
        for _ in range(bench.rounds):
            with outputs() as prefix, outputs() as their_prefix:
                timing, reports = contenders.rotwatch(bench.binary, source, prefix)
                theirs = contenders.kafka_streams(class_path, source, their_prefix, AMPLE_HEAP_MIB)
                contenders.check_reports("Kafka Streams", their_prefix, source.calls)
                if not ours:
                    compare_reports(bench, prefix, their_prefix)
                    written = {"reports": reports, "state": count(f"{prefix}.state")}
                    bare = contenders.floor(source, prefix, written)
                    bench.add(floor_vs_kafka_streams=bare.per_cpu_second / theirs.per_cpu_second)
            ours.append(timing)
            ample.append(theirs.cpu_seconds)
            bench.add_timing("calls", timing)
            bench.add_timing("kafka_streams", theirs)
            bench.add(
                speed_vs_kafka_streams=timing.per_cpu_second / theirs.per_cpu_second,
                kafka_streams_uncounted_compiler_seconds=theirs.compiler_seconds,
            )
        heap_mib, least = smallest_heap(class_path, source, WORKABLE_SLOWDOWN * statistics.median(ample))
    bench.add(kafka_streams_small_heap_mib=heap_mib)
    bench.add_timing("kafka_streams_small", least)
    for timing in ours:
        bench.add(memory_vs_kafka_streams=timing.peak_bytes / least.peak_bytes)


def smallest_heap(class_path: str, source: Input, cpu_limit: float) -> tuple[int, Timing]:
    for heap_mib in HEAPS_MIB:
        with outputs() as prefix:
            try:
                timing = contenders.kafka_streams(class_path, source, prefix, heap_mib, cpu_limit)
            except Failed as failure:
                say(f"  {heap_mib} MiB is not workable: {str(failure).splitlines()[0]}")
                continue
            contenders.check_reports("Kafka Streams", prefix, source.calls)
            return heap_mib, timing
    raise Failed("Kafka Streams has no workable heap")


def compare_reports(bench: Bench, ours: str, theirs: str) -> None:
    found = harness("compare", f"{ours}.reports", f"{theirs}.reports")
    if found["agreement"] < LEAST_AGREEMENT:
        raise Failed(f"only {found['agreement']:.1%} of Kafka Streams' reports agree with rotwatch's")
    if missing := found["missing_fields"]:
        say(f"  in its favour, Kafka Streams doesn't write {', '.join(missing)}")
    bench.add(
        kafka_streams_agreement=found["agreement"], kafka_streams_report_bytes_ratio=found["bytes_ratio"]
    )


def floor(bench: Bench) -> None:
    with filled("full", bench.scaled(800_000)) as source:
        for _ in range(bench.rounds):
            with outputs() as prefix:
                ours, reports = contenders.rotwatch(bench.binary, source, prefix)
                state = count(f"{prefix}.state")
                bare = contenders.floor(source, prefix, {"reports": reports, "state": state})
            bench.add_timing("full", ours)
            bench.add(
                floor_events_per_cpu_second=bare.per_cpu_second,
                speed_vs_floor=ours.per_cpu_second / bare.per_cpu_second,
                state_bytes_per_event=state.bytes / source.events,
                state_records_per_event=state.records / source.events,
                report_bytes_per_event=reports.bytes / source.events,
            )


def latency(bench: Bench) -> None:
    class_path, events = build_peer(), bench.scaled(LIVE_SECONDS * RATE)
    # As small as the scorer's fetches. Those that suit a backlog would add to the peer's waits.
    fetches = ["consumer.fetch.min.bytes=32768", "consumer.fetch.max.wait.ms=10"]
    for _ in range(bench.rounds):
        with outputs() as prefix:
            contenders.create_events(prefix)
            with Rotwatch(bench.binary, prefix, "score") as process:
                process.await_ready()
                ours = send_live(process.name, prefix, events)
                bench.add(live_events_per_cpu_second=events / process.cpu_seconds())
            contenders.check_rotwatch(prefix, ours["calls"])
            bench.add(live_state_bytes_per_event=count(f"{prefix}.state").bytes / events)
        with outputs() as prefix:
            topic = contenders.create_events(prefix)
            with contenders.kafka_streams_process(
                class_path, topic, prefix, AMPLE_HEAP_MIB, *fetches
            ) as java:
                java.await_line("RUNNING")
                theirs = send_live(java.name, prefix, events)
            contenders.check_reports(java.name, prefix, theirs["calls"])
        for name in ("p50_ms", "p99_ms", "max_ms"):
            bench.add(**{name: ours[name], f"kafka_streams_{name}": theirs[name]})


def send_live(name: str, prefix: str, events: int) -> Any:
    pace = [f"--events={events}", f"--rate={RATE}", "--warm-up=0.5"]
    found = harness("latency", f"{prefix}.reports", f"{prefix}.events", "full", *pace)
    say(
        f"  {name}: p50 {found['p50_ms']:.0f} ms, p99 {found['p99_ms']:.0f} ms at {found['rate']:,.0f} a second"
    )
    if found["rate"] < 0.98 * RATE:
        raise Failed(f"the producer could send only {found['rate']:,.0f} events a second")
    return found


def distant(bench: Bench) -> None:
    # The short warm-up leaves out joining the group, which is no part of a backlog.
    with (
        filled("full", bench.scaled(600_000), warm_up=0.01) as source,
        contenders.distant_brokers(ROUND_TRIP_MS) as brokers,
    ):
        near, far = bench.score(source), bench.score(source, kafka__brokers=brokers)
    bench.add_timing("distant", far)
    bench.add(distant_slowdown=near.per_second / far.per_second)


def otlp(bench: Bench) -> None:
    """From the Collector's topic to the reports, with each role in a process of its own."""
    with outputs() as prefix:
        topic, size = (
            f"{prefix}.spans",
            [f"--events={bench.scaled(200_000)}", f"--agents={bench.scaled(2000)}"],
        )
        contenders.create_events(prefix)
        harness("create", topic)
        sent = harness("spans", topic, "text", *size)
        with (
            Rotwatch(bench.binary, prefix, "score") as scorer,
            Rotwatch(bench.binary, prefix, "normalize", otlp__topics=topic) as normalizer,
        ):
            harness("await", f"{prefix}.reports", sent["calls"])
            mapping, scoring = normalizer.cpu_seconds(), scorer.cpu_seconds()
        contenders.check_rotwatch(prefix, sent["calls"])
    bench.add(
        otlp_spans_per_cpu_second=sent["spans"] / (mapping + scoring),
        otlp_normalize_spans_per_cpu_second=sent["spans"] / mapping,
        otlp_score_spans_per_cpu_second=sent["spans"] / scoring,
    )


def advice(bench: Bench) -> None:
    for _ in range(bench.rounds):
        waits = waits_ms(bench.binary, bench.scaled(100))
        p50, p99 = rank(waits, 0.5), rank(waits, 0.99)
        say(f"  p50 {p50:.0f} ms, p99 {p99:.0f} ms over {len(waits):,} requests")
        bench.add(advice_p50_ms=p50, advice_p99_ms=p99, advice_p99_commit_intervals=p99 / COMMIT_MS)


def growth(bench: Bench) -> None:
    for small, large in costs_by_size(bench, agents=48, rounds=bench.rounds):
        bench.add(cost_growth=large / small, us_at_20_chunks=small, us_at_2000_chunks=large)


def heedless(bench: Bench) -> None:
    for small, large in costs_by_size(bench, "--heedless", agents=8, rounds=1):
        bench.add(heedless_cost_growth=large / small)


def costs_by_size(bench: Bench, *options: str, agents: int, rounds: int) -> list[list[float]]:
    """Microseconds for each event, at 20 chunks and at 2,000."""
    # An agent has 2,000 chunks after 3,500 events. Few agents make uneven partitions, which end at
    # different times, so the time of a run that stops there is taken from that of a longer one.
    agents = bench.scaled(agents)
    short, long, fleet = agents * 4000, agents * 10_000, [f"--agents={agents}", "--busy=100", *options]
    with ExitStack() as topics:
        sources = [
            [topics.enter_context(filled("full", n, *fleet, size, warm_up=0)) for n in (short, long)]
            for size in ("--chunks=20", "--chunks=2000")
        ]

        def cost(pair: list[Input]) -> float:
            less, more = (bench.score(source).cpu_seconds for source in pair)
            return 1e6 * (more - less) / (long - short)

        return [[cost(pair) for pair in sources] for _ in range(rounds)]


def million(bench: Bench) -> None:
    agents = bench.scaled(1_000_000)
    with filled("calls", 2 * agents, f"--agents={agents}") as source, outputs() as prefix:
        timing, _ = contenders.rotwatch(bench.binary, source, prefix)
        bench.add(bytes_per_agent=timing.peak_bytes / agents)
        started = time.monotonic()
        with Rotwatch(bench.binary, prefix, "score", kafka__topics__events=source.topic) as process:
            process.await_ready(sessions=agents)
            bench.add(
                restore_seconds=time.monotonic() - started,
                restore_cpu_seconds=process.cpu_seconds(),
                restore_peak_mb=process.peak_bytes() / 1e6,
            )


def mature(bench: Bench) -> None:
    """The memory of one more agent whose window and lists of recent ids have filled."""
    fleets, peaks = (bench.scaled(5_000), bench.scaled(35_000)), []
    for agents in fleets:
        with filled("calls", 50 * agents, f"--agents={agents}", "--busy=100", warm_up=0) as source:
            peaks.append(bench.score(source).peak_bytes)
    bench.add(bytes_per_mature_agent=(peaks[1] - peaks[0]) / (fleets[1] - fleets[0]))


def json(bench: Bench) -> None:
    with filled("full", bench.scaled(800_000), "--encoding=json") as source:
        bench.add_timing("json", bench.score(source))


def text(bench: Bench) -> None:
    with filled("text", bench.scaled(200_000), f"--agents={bench.scaled(2000)}") as source:
        timing = bench.score(source)
    bench.add(text_mb_per_cpu_second=timing.per_cpu_second * source.text_bytes / source.events / 1e6)


def workers(bench: Bench) -> None:
    with filled("full", bench.scaled(600_000)) as source:
        one, two = bench.score(source), bench.score(source, kafka__workers="2")
    bench.add_timing("one_worker", one)
    bench.add_timing("two_workers", two)
    bench.add(two_workers_speedup=two.per_second / one.per_second)


def history(bench: Bench) -> None:
    if not (url := os.environ.get("ROTWATCH_CLICKHOUSE__URL")):
        raise Failed("set ROTWATCH_CLICKHOUSE__URL along with the brokers")
    with filled("full", bench.scaled(600_000)) as source, outputs() as prefix:
        _, reports = contenders.rotwatch(bench.binary, source, prefix)
        database = prefix.replace("-", "_")
        settings = {"clickhouse__url": url, "clickhouse__database": database}
        try:
            with Rotwatch(bench.binary, prefix, "history", **settings) as process:
                process.await_ready()
                started = time.monotonic()
                await_rows(process, url, f"{database}.report_log", reports.records)
                bench.add(
                    history_reports_per_cpu_second=reports.records / process.cpu_seconds(),
                    history_reports_per_second=reports.records / (time.monotonic() - started),
                    history_peak_mb=process.peak_bytes() / 1e6,
                )
            if (distinct := int(query(url, f"SELECT count() FROM {database}.reports"))) != reports.records:
                raise Failed(f"ClickHouse has {distinct} distinct reports of {reports.records}")
        finally:
            query(url, f"DROP DATABASE IF EXISTS {database} SYNC")


def await_rows(process: Rotwatch, url: str, table: str, expected: int) -> None:
    deadline = time.monotonic() + 600
    while (rows := int(query(url, f"SELECT count() FROM {table}"))) < expected:
        process.check()
        if time.monotonic() > deadline:
            raise Failed(f"ClickHouse has only {rows} of {expected} reports")
        time.sleep(0.25)


def query(url: str, statement: str) -> str:
    with urllib.request.urlopen(url, statement.encode(), timeout=120) as answer:
        return str(answer.read().decode())


def tenfold(bench: Bench) -> None:
    """With few agents, so that even in the short run their contexts have grown."""
    timings = []
    for events in (200_000, 2_000_000):
        with filled("full", bench.scaled(events), f"--agents={bench.scaled(500)}") as source:
            timings.append(bench.score(source))
    short, long = timings
    bench.add_timing("short_run", short)
    bench.add_timing("long_run", long)
    bench.add(
        tenfold_cpu_ratio=long.cpu_seconds / short.cpu_seconds,
        tenfold_memory_ratio=long.peak_bytes / short.peak_bytes,
    )


MEASURES: dict[str, Callable[[Bench], None]] = {
    measure.__name__: measure
    for measure in (
        peer,
        floor,
        latency,
        advice,
        growth,
        heedless,
        distant,
        otlp,
        million,
        mature,
        json,
        text,
        workers,
        history,
        tenfold,
    )
}
