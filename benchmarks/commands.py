"""Running whole commands, and what they cost."""

import shlex
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

# A small process starts the command, as a child inherits its parent's peak of memory.
_METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def dunnock_run(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "dunnock", "run", "--quiet", *arguments]


def output_of(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise _failure(words, done.stdout + done.stderr)
    return done.stdout


def cost_of(*command: object) -> Cost:
    """From start to exit."""
    seconds, peak = map(float, output_of(sys.executable, "-c", _METER, *command).split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def seconds_to_output(*command: object) -> float:
    """From start to the first byte of standard output."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            first = process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        if process.returncode or not first:
            log.seek(0)
            raise _failure(words, log.read())
    return seconds


def _failure(words: list[str], output: str) -> SystemExit:
    return SystemExit(f"{shlex.join(words)} failed:\n{output[-4000:]}")
