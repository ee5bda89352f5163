"""Dunnock beside llama.cpp, in turns on one machine. Prints the tables of docs/performance.md."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from llama_cpp import VERSION, LlamaCpp
from python_share import python_share

import dunnock
from dunnock.tools.bench import Workloads

_PROMPT_TOKENS, _NEW_TOKENS, _BATCH_TOKENS, _SEQUENCES = 512, 128, 64, 16
_PEERS = Path(__file__).parent.parent / "build" / "peers"


@dataclass
class Contest:
    work: str
    peer_format: str
    ours: Callable[[], float]
    theirs: Callable[[bool], float]  # with flash attention on or off
    our_speeds: list[float] = field(default_factory=list)
    their_speeds: dict[bool, list[float]] = field(default_factory=lambda: {True: [], False: []})

    def run_round(self, number: int) -> None:
        """Our run lies between the peer's two, so both sides see the same minute."""
        first = number % 2 == 0
        self.their_speeds[first].append(self.theirs(first))
        self.our_speeds.append(self.ours())
        self.their_speeds[not first].append(self.theirs(not first))

    def row(self) -> str:
        peer = max(self.their_speeds.values(), key=statistics.median)
        ratios = [ours / theirs for ours, theirs in zip(self.our_speeds, peer, strict=True)]
        ours, theirs = statistics.median(self.our_speeds), statistics.median(peer)
        return (
            f"| {self.work} | {ours:,.0f} | {theirs:,.0f} ({self.peer_format}) "
            f"| {statistics.median(ratios):.2f}x | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def contests(narrow: dunnock.Model, stored: dunnock.Model, peer: LlamaCpp) -> list[Contest]:
    folder = Path(stored.info.file).parent
    q8, f16 = peer.convert(folder, "q8_0"), peer.convert(folder, "f16")
    ours_8, ours_stored = Workloads(narrow), Workloads(stored)
    bind = functools.partial
    return [
        Contest(
            "Decode, 8 bits",
            "Q8_0",
            bind(ours_8.decode, _NEW_TOKENS),
            bind(peer.single, q8, new=_NEW_TOKENS),
        ),
        Contest(
            "Decode, as stored",
            "F16",
            bind(ours_stored.decode, _NEW_TOKENS),
            bind(peer.single, f16, new=_NEW_TOKENS),
        ),
        Contest(
            f"Prefill of {_PROMPT_TOKENS} tokens, 8 bits",
            "Q8_0",
            bind(ours_8.prefill, _PROMPT_TOKENS),
            bind(peer.single, q8, prompt=_PROMPT_TOKENS),
        ),
        Contest(
            f"{_SEQUENCES} sequences at once, 8 bits",
            "Q8_0",
            bind(ours_8.decode, _BATCH_TOKENS, _SEQUENCES),
            bind(peer.batch, q8, sequences=_SEQUENCES, new=_BATCH_TOKENS),
        ),
    ]


def peak_megabytes(model: str, bits: int, threads: int) -> float:
    """Of a whole `dunnock run`. A small process starts it, as a child inherits the peak."""
    run = [sys.executable, "-m", "dunnock", "run", model, "Once upon a time", "--ignore-eos"]
    run += ["--quiet", "--bits", str(bits), "--threads", str(threads)]
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, *run]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    peer = LlamaCpp(_PEERS, arguments.threads)
    narrow, stored = (
        dunnock.load(arguments.model, bits=bits, threads=arguments.threads) for bits in (8, 0)
    )
    table, shares = contests(narrow, stored, peer), []
    for number in range(arguments.rounds):
        print(f"Round {number + 1} of {arguments.rounds}", file=sys.stderr, flush=True)
        for contest in table:
            contest.run_round(number)
        shares.append(python_share(narrow))

    print(f"{arguments.model} ({narrow._how.partition(', ')[2]}); llama-cpp-python {VERSION}\n")
    print("| Work | Dunnock, tokens/s | llama.cpp, tokens/s | Ratio | Range of ratios |")
    print("|---|---|---|---|---|")
    print("\n".join(contest.row() for contest in table))
    print("\n| Measure | Value |\n|---|---|")
    for name, values in zip(shares[0], zip(*map(dict.values, shares), strict=True), strict=True):
        print(f"| {name} | {statistics.median(values):.0f} us |")
    for bits, name in ((8, "8 bits"), (0, "as stored")):
        megabytes = peak_megabytes(arguments.model, bits, arguments.threads)
        print(f"| Peak memory for 256 tokens, {name} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
