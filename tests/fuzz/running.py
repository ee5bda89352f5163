"""Watches over workers, so that a crash or a hang is one more outcome."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

SOUND = ("ran", "refused")
_ENDINGS = {-signal.SIGPROF: "It ran out of time.", -signal.SIGALRM: "It waited for ever."}


def outcomes(root, target, numbers, worker=("-m", "fuzz.worker")):
    """Each number of the range, with one of `SOUND` or else the story of its fault."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONHASHSEED": "0",
        "HF_HUB_OFFLINE": "1",  # a spoiled file may name a tokenizer to download
        "DUNNOCK_CACHE_GB": "0",
        # Each thread of a library's pool counts against the cap on mapped memory.
        **dict.fromkeys(("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"),
    }
    number, log = numbers.start, root / "log"
    while number < numbers.stop:
        command = [sys.executable, *worker, str(root), target, str(number), str(numbers.stop)]
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, env=environment
            ) as process,
        ):
            try:
                for line in process.stdout:
                    yield number, json.loads(line)
                    number += 1
                status = process.wait()
            finally:
                process.kill()
        if number < numbers.stop:
            ending = _ENDINGS.get(status, f"The worker ended with status {status}.")
            yield number, f"{log.read_text(errors='replace')[-3000:]}\n{ending}"
            number += 1


def report(target, number, fault):
    return f"{fault.rstrip()}\nTo replay it: scripts/fuzz {target} --case {number}\n"
