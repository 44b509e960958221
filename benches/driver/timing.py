"""Times a consumer group's way through a topic, from outside."""

import json
import math
import subprocess
import time
from dataclasses import dataclass

from .process import Process
from .tools import HARNESS, Failed

STALLED_SECONDS = 120
# Work is done before it is committed, so a short stretch is timed wrongly.
LEAST_SHARE = 0.2


@dataclass(frozen=True)
class Timing:
    """Rates are for the stretch after the warm-up. The rest is for the process's whole life."""

    per_cpu_second: float
    per_second: float
    compiler_seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        rates = f"{self.per_cpu_second:,.0f} per CPU-second, {self.per_second:,.0f} per second"
        return f"{rates}, {self.peak_bytes / 1e6:,.0f} MB"


@dataclass(frozen=True)
class Mark:
    share: float
    seconds: float
    cpu_seconds: float
    compiler_seconds: float


def follow(
    process: Process, group: str, topic: str, records: int, warm_up: float, cpu_limit: float = math.inf
) -> Timing:
    """Times from when every partition is past the share `warm_up`, or the whole topic is past twice that."""
    share, moved_at = 0.0, time.monotonic()
    start = None if warm_up else Mark(0, moved_at, 0, 0)
    with subprocess.Popen([HARNESS, "watch", group, topic], stdout=subprocess.PIPE) as watcher:
        try:
            lines = map(json.loads, watcher.stdout or [])
            ends: list[int] = next(lines, [])
            for offsets in lines:
                process.check()
                now, cpu_seconds = time.monotonic(), process.cpu_seconds()
                if cpu_seconds > cpu_limit:
                    raise Failed(f"{process.name} took over {cpu_limit:.0f} CPU-seconds")
                if now > moved_at + STALLED_SECONDS:
                    raise Failed(f"{process.name} has stalled at {share:.0%} of {topic}")
                if sum(offsets) / sum(ends) == share:
                    continue
                share, moved_at = sum(offsets) / sum(ends), now
                if offsets == ends:
                    if not start:
                        raise Failed(f"{topic} is too short to time: raise --scale")
                    end = Mark(share, now, cpu_seconds, process.compiler_seconds())
                    return between(start, end, records, process.peak_bytes())
                all_warm = all(at >= end * warm_up for at, end in zip(offsets, ends, strict=True))
                if not start and (all_warm or share >= 2 * warm_up):
                    start = Mark(share, now, cpu_seconds, process.compiler_seconds())
        finally:
            watcher.terminate()
    raise Failed(f"the offsets of {group} can't be read")


def between(start: Mark, end: Mark, records: int, peak_bytes: int) -> Timing:
    done = records * (end.share - start.share)
    compiling = end.compiler_seconds - start.compiler_seconds
    working = end.cpu_seconds - start.cpu_seconds - compiling
    if working <= 0 or end.share - start.share < LEAST_SHARE:
        raise Failed("too little of the run is left after its warm-up: raise --scale")
    return Timing(
        done / working, done / (end.seconds - start.seconds), compiling, end.cpu_seconds, peak_bytes
    )
