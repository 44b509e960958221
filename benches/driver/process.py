"""A contender's process, as Linux accounts for it."""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from .tools import WORK, Failed

READY_SECONDS = 300


class Process:
    def __init__(self, name: str, command: list[str], env: dict[str, str] | None = None) -> None:
        self.name = name
        handle, path = tempfile.mkstemp(".log", dir=WORK)
        self.log = Path(path)
        with open(handle, "w") as log:
            self.child = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.proc = Path(f"/proc/{self.child.pid}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.child.terminate()
        try:
            self.child.wait(2 if error else 30)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()
        # The last process's log is kept, for whoever wonders about a figure or a failure.
        self.log.replace(WORK / "contender.log")

    def await_line(self, line: str) -> None:
        deadline = time.monotonic() + READY_SECONDS
        while line not in self.log.read_text().splitlines():
            self.check()
            if time.monotonic() > deadline:
                raise Failed(f"{self.name} didn't print {line} in {READY_SECONDS} seconds")
            time.sleep(0.1)

    def check(self) -> None:
        if self.child.poll() is not None:
            lines = [line for line in self.log.read_text().splitlines() if line[:1] != "\t"]
            last_words = "\n".join(lines[-5:])
            raise Failed(f"{self.name} exited with {self.child.returncode}: {last_words}")

    def cpu_seconds(self) -> float:
        """User and system time of all its threads, living or not."""
        return cpu_seconds(self.proc)

    def compiler_seconds(self) -> float:
        """The part of that which a JVM's just-in-time compilers took."""
        seconds = 0.0
        for thread in self.proc.glob("task/*"):
            try:
                if re.match(r"C\d Compiler", (thread / "comm").read_text()):
                    seconds += cpu_seconds(thread)
            except (FileNotFoundError, ProcessLookupError):
                continue
        return seconds

    def peak_bytes(self) -> int:
        found = re.search(r"VmHWM:\s*(\d+)", (self.proc / "status").read_text())
        if not found:
            raise Failed(f"{self.name} has exited")
        return int(found[1]) * 1024


def cpu_seconds(folder: Path) -> float:
    after_name = (folder / "stat").read_text().rpartition(")")[2].split()
    return (int(after_name[11]) + int(after_name[12])) / os.sysconf("SC_CLK_TCK")
