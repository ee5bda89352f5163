"""Models that are given as code, with random weights, beside the family and their own loops."""

import dataclasses
import os
import runpy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nanogpt_model
import torch
from contest import Contest, hold, peak_megabytes, sampled

import dunnock
from dunnock.tools.bench import Workloads

_TOKENS = 255
_SMALL = nanogpt_model.Config(65, 256, 6, 6, 384, bias=False)
_GPT2 = nanogpt_model.Config(50257, 1024, 12, 12, 768, bias=True)
_MIXER = {"vocab_size": 32768, "n_embd": 384, "n_layer": 14, "n_streams": 32, "stream_dim": 64}


class _Numbers:
    """A tokenizer for any number of rows, where only speed matters."""

    def __init__(self, size: int) -> None:
        self.vocab_size = size

    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return "".join(f" {each}" for each in ids)


def _saved_gpt(path: Path, config: nanogpt_model.Config) -> nanogpt_model.GPT:
    module = nanogpt_model.GPT(config).eval()
    torch.save({"model": module.state_dict(), "model_args": dataclasses.asdict(config)}, path)
    return module


@torch.inference_mode()
def _own_loop(next_logits: Callable[[list[int]], torch.Tensor]) -> float:
    ids, started = [0], time.perf_counter()
    for _ in range(_TOKENS):
        ids.append(sampled(next_logits(ids)))
    return _TOKENS / (time.perf_counter() - started)


def _decoding(path: Path, rows: int, **arguments: object) -> Callable[[], float]:
    model = dunnock.load(path, _Numbers(rows), backend="native", **arguments)
    return partial(Workloads(model).decode, _TOKENS)


def _nanogpt(path: Path, threads: int) -> list[Contest]:
    module = _saved_gpt(path, _SMALL)
    load = partial(_decoding, path, _SMALL.vocab_size, threads=threads)
    stored, narrow = (load(code=nanogpt_model.__file__, bits=bits) for bits in (None, 8))
    family = partial(load, settings={"activation": "gelu"})
    uncached = partial(_own_loop, lambda ids: module(torch.tensor([ids]), last_only=True)[0, 0])
    return [
        Contest("nanoGPT, 6 x 384, as stored", "the built-in family", stored, [family()]),
        Contest("nanoGPT, 6 x 384, 8 bits", "the built-in family", narrow, [family(bits=8)]),
        Contest("nanoGPT, 6 x 384, 8 bits", "its own loop, uncached", narrow, [uncached]),
    ]


def _stream_mixer(path: Path, code: Path, threads: int) -> Contest:
    module = runpy.run_path(str(code))["GPT"].from_config(_MIXER).eval()
    torch.save({"model": module.state_dict(), "config": _MIXER}, path)
    states = None

    def next_logits(ids: list[int]) -> torch.Tensor:
        nonlocal states
        last = torch.tensor([ids[-1:]])
        is_first = len(ids) == 1
        logits, states = module.forward_with_states(last) if is_first else module.step(last, states)
        return logits[0, 0]

    ours = _decoding(path, _MIXER["vocab_size"], code=str(code), bits=8, threads=threads)
    theirs = partial(_own_loop, next_logits)
    return Contest("Stream Mixer, 14 x 384, 8 bits", "its own `step` loop", ours, [theirs])


def _capturing(path: Path, *, fused: bool, threads: int) -> None:
    _saved_gpt(path, dataclasses.replace(_GPT2, fused=fused))
    flags = ["--code", nanogpt_model.__file__, "--backend", "native", "--threads", threads]
    attention = "fused" if fused else "written out"
    for run in ("first run", "second run"):
        started = time.perf_counter()
        peak = peak_megabytes(path, "A", "-n", 1, "--tokenizer", "gpt2", *flags)
        print(
            f"| Attention {attention}, {run} | {time.perf_counter() - started:.1f} | {peak:,.0f} |"
        )


def measure(threads: int, rounds: int, stream_mixer: Path | None) -> None:
    torch.set_num_threads(threads)
    print(f"\nCaptured models, {_TOKENS} tokens, {threads} threads; PyTorch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["DUNNOCK_CACHE_DIR"] = str(folder / "cache")
        contests = _nanogpt(folder / "small.pt", threads)
        if stream_mixer:
            contests.append(_stream_mixer(folder / "mixer.pt", stream_mixer, threads))
        hold(contests, rounds)
        print("\n| GPT-2 124M at 1,024, start to exit | Seconds | Peak MB |\n|---|---|---|")
        for fused in (True, False):
            _capturing(folder / f"large-{fused}.pt", fused=fused, threads=threads)
