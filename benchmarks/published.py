"""A published model beside llama.cpp."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from contest import Contest, Measure, hold, peak_megabytes
from llama_cpp import VERSION, LlamaCpp
from python_share import python_share

import dunnock
from dunnock.tools.bench import Workloads

_PROMPT_TOKENS, _NEW_TOKENS, _BATCH_TOKENS, _SEQUENCES = 512, 128, 64, 16


def contests(narrow: dunnock.Model, stored: dunnock.Model, peer: LlamaCpp) -> list[Contest]:
    folder = Path(stored.info.file).parent
    q8, f16 = peer.convert(folder, "q8_0"), peer.convert(folder, "f16")
    ours_8, ours_stored = Workloads(narrow), Workloads(stored)

    def either_attention(measure: Callable[..., float], model: Path, **work: int) -> list[Measure]:
        return [partial(measure, model, flash, **work) for flash in (True, False)]

    return [
        Contest(
            "Decode, 8 bits",
            "llama.cpp Q8_0",
            partial(ours_8.decode, _NEW_TOKENS),
            either_attention(peer.single, q8, new=_NEW_TOKENS),
        ),
        Contest(
            "Decode, as stored",
            "llama.cpp F16",
            partial(ours_stored.decode, _NEW_TOKENS),
            either_attention(peer.single, f16, new=_NEW_TOKENS),
        ),
        Contest(
            f"Prefill of {_PROMPT_TOKENS} tokens, 8 bits",
            "llama.cpp Q8_0",
            partial(ours_8.prefill, _PROMPT_TOKENS),
            either_attention(peer.single, q8, prompt=_PROMPT_TOKENS),
        ),
        Contest(
            f"{_SEQUENCES} sequences at once, 8 bits",
            "llama.cpp Q8_0",
            partial(ours_8.decode, _BATCH_TOKENS, _SEQUENCES),
            either_attention(peer.batch, q8, sequences=_SEQUENCES, new=_BATCH_TOKENS),
        ),
    ]


def measure(name: str, threads: int, rounds: int) -> None:
    narrow, stored = (dunnock.load(name, bits=bits, threads=threads) for bits in (8, 0))
    print(f"\n{name} ({narrow._how.partition(', ')[2]}); llama-cpp-python {VERSION}\n")
    hold(contests(narrow, stored, LlamaCpp(threads)), rounds)
    print("\n| Measure | Value |\n|---|---|")
    shares = [python_share(narrow) for _ in range(rounds)]
    for what in shares[0]:
        print(f"| {what} | {statistics.median(share[what] for share in shares):.0f} us |")
    for bits, width in ((8, "8 bits"), (0, "as stored")):
        peak = peak_megabytes(name, "Hello", "--ignore-eos", "--bits", bits, "--threads", threads)
        print(f"| Peak memory for 256 tokens, {width} | {peak:.0f} MB |")
