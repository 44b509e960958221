"""Builds the contenders, and provides the servers and the harness."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
HARNESS = RELEASE / "harness"
WORK = ROOT / "target/bench"
STARTED = time.monotonic()


class Failed(Exception):
    """A step failed or gave wrong output, so no figure that rests on it can be trusted."""


def say(message: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {message}", file=sys.stderr, flush=True)


def output(*command: object, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        raise Failed(f"{words[0]} is missing")
    done = subprocess.run(words, check=False, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Failed(f"{' '.join(words)} exited with {done.returncode}\n{done.stdout}".strip())
    return done.stdout


def harness(*arguments: object) -> Any:
    return json.loads(output(HARNESS, *arguments) or "null")


def build_rust(*binaries: str) -> None:
    say(f"building {' and '.join(binaries)}")
    # Naming both packages gives them the same features, and so one build of each dependency.
    packages = ["--package=rotwatch", "--package=harness"]
    output("cargo", "build", "--release", "--locked", *packages, *(f"--bin={name}" for name in binaries))


@functools.cache
def build_peer() -> str:
    """Returns the Kafka Streams application's class path."""
    say("building the Kafka Streams application")
    output("mvn", "--batch-mode", "--quiet", "--file", "benches/kafka-streams/pom.xml", "compile")
    built = WORK / "kafka-streams"
    return f"{built / 'classes'}:{(built / 'classpath').read_text()}"


@contextmanager
def servers() -> Iterator[None]:
    """Starts a stack for this run alone, unless the environment names brokers."""
    if "ROTWATCH_KAFKA__BROKERS" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="stack-", dir=WORK) as folder:
        stack, env = ROOT / "scripts/stack", {**os.environ, "STACK_DIR": folder}
        try:
            output(stack, "up", env=env)
            for line in output(stack, "env", env=env).splitlines():
                name, value = line.removeprefix("export ").split("=", 1)
                os.environ[name] = value
            yield
        finally:
            output(stack, "down", env=env)
