"""Running `dunnock batch`, and reading what it wrote with none of Dunnock's code."""

import json
import time

from dunnock.cli.main import main

# Processors. They change no logit, so a job gives the same text with them as without.
PROCESSORS = """
import os, pathlib, time

HERE = pathlib.Path(__file__).parent

def held(ids, logits):
    '''A prompt that starts with "!" waits while the file `hold` exists.'''
    if ids[0] == ord("!") and (HERE / "hold").exists():
        (HERE / "pid.new").write_text(str(os.getpid()))
        (HERE / "pid.new").rename(HERE / "held")
        while (HERE / "hold").exists():
            time.sleep(0.01)
    return logits

def fatal(ids, logits):
    if ids[0] == ord("!") and (HERE / "hold").exists():
        os._exit(1)
    return logits

def failing(ids, logits):
    if ids[0] == ord("!"):
        raise ValueError("no shouting")
    return logits
"""


def batch(*arguments):
    """In this process. Gives the exit status."""
    return main(["batch", *map(str, arguments)])


def prompts_file(path, count, held_at=None):
    prompts = [f"{'!' * (n == held_at)}row {n} {'é' * (n % 7)}." for n in range(count)]
    path.write_text("".join(f"{prompt}\n" for prompt in prompts), encoding="utf-8")
    return prompts


def json_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def answers(path):
    return [row["answer"] for row in json_rows(path)]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None or condition(), process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def contents(folder):
    """Of every file, with when it was written."""
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
