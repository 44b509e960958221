import argparse
import os
import re
import signal
import sys
from pathlib import Path

from . import summary
from .measures import MEASURES, Bench, warm_up
from .tools import RELEASE, WORK, Failed, build_rust, say, servers


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures rotwatch against Kafka Streams and the bare client: see docs/performance.md.",
        epilog="It starts servers of its own unless ROTWATCH_KAFKA__BROKERS is set.",
    )
    parser.add_argument(
        "measures", nargs="*", metavar="MEASURE", help=f"{', '.join(MEASURES)} [default: all]"
    )
    parser.add_argument("--json", action="store_true", help="end with the medians as one line of JSON")
    parser.add_argument("--rounds", type=int, default=3, help="of the first five measures [default: 3]")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies each workload's size [default: 1]"
    )
    parser.add_argument(
        "--rotwatch",
        metavar="FILE",
        default=os.environ.get("ROTWATCH_BIN"),
        help="the binary to measure [default: ROTWATCH_BIN, or else a release build]",
    )
    chosen = parser.parse_args()
    if unknown := set(chosen.measures) - set(MEASURES):
        parser.error(f"no measure is called {', '.join(unknown)}: choose from {', '.join(MEASURES)}")
    if chosen.rounds < 1 or chosen.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    if chosen.rotwatch and not os.access(chosen.rotwatch, os.X_OK):
        parser.error(f"{chosen.rotwatch} is not a program")
    if sys.platform != "linux":
        parser.error("CPU time and memory are read from /proc, which needs Linux")
    return chosen


def describe_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    say(
        f"{cores} cores of {model[1] if model else 'an unknown CPU'}, with a load of {os.getloadavg()[0]:.1f}"
    )
    addresses = {"ROTWATCH_KAFKA__BROKERS", "ROTWATCH_CLICKHOUSE__URL"}
    for name in os.environ.keys() - addresses:
        if name.startswith("ROTWATCH_") and "__" in name:
            say(f"{name} is set, so this is not rotwatch's default configuration")


def main() -> None:
    chosen = options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    describe_machine()
    WORK.mkdir(parents=True, exist_ok=True)
    build_rust("harness", *([] if chosen.rotwatch else ["rotwatch"]))
    bench = Bench(os.path.abspath(chosen.rotwatch or RELEASE / "rotwatch"), chosen.rounds, chosen.scale)
    failures = []
    with servers():
        say("== warm-up")
        warm_up(bench)
        for name in chosen.measures or MEASURES:
            say(f"== {name}")
            earlier = set(bench.figures)
            try:
                MEASURES[name](bench)
            except Failed as failure:
                say(f"  failed: {failure}")
                failures.append(name)
                for figure in set(bench.figures) - earlier:
                    del bench.figures[figure]
    print(summary.table(bench.figures))
    if failures:
        say(f"these failed, and their figures are left out: {', '.join(failures)}")
    if chosen.json:
        print(summary.json_line(bench.figures))
    sys.exit(1 if failures else 0)


try:
    main()
except Failed as failure:
    sys.exit(f"bench: {failure}")
except KeyboardInterrupt:
    sys.exit(130)
