"""Models that are given as code, with random weights, beside the family and their own loops."""

import dataclasses
import runpy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nanogpt_model
import torch
from commands import cost_of, dunnock_run
from contest import Contest, Rival, Row
from entrants import Entrants
from own_loop import own_loop
from results import Figure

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


def _decoding(path: Path, rows: int, **arguments: object) -> Callable[[], float]:
    model = dunnock.load(path, _Numbers(rows), backend="native", **arguments)
    return partial(Workloads(model).decode, _TOKENS)


def _nanogpt(path: Path, threads: int) -> Row:
    module = _saved_gpt(path, _SMALL)
    load = partial(_decoding, path, _SMALL.vocab_size, threads=threads)
    stored, narrow = (load(code=nanogpt_model.__file__, bits=bits) for bits in (None, 8))
    family = partial(load, settings={"activation": "gelu"})
    uncached = partial(
        own_loop, lambda ids: module(torch.tensor([ids]), last_only=True)[0, 0], _TOKENS
    )
    work = "Captured nanoGPT, 6 x 384"
    yield Contest(f"{work}, as stored", stored, [Rival("the built-in family", {"": family()})])
    rivals = [
        Rival("the built-in family", {"": family(bits=8)}),
        Rival("its own loop, uncached", {"": uncached}),
    ]
    yield Contest(f"{work}, 8 bits", narrow, rivals)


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
    theirs = Rival("its own `step` loop", {"": partial(own_loop, next_logits, _TOKENS)})
    return Contest("Captured Stream Mixer, 14 x 384, 8 bits", ours, [theirs])


def _capturing(path: Path, *, fused: bool, threads: int) -> Row:
    _saved_gpt(path, dataclasses.replace(_GPT2, fused=fused))
    flags = ["--code", nanogpt_model.__file__, "--backend", "native", "--threads", threads]
    for run in ("first run", "second run"):
        cost = cost_of(*dunnock_run(path, "A", "-n", 1, "--tokenizer", "gpt2", *flags))
        work = f"Captured GPT-2 124M, attention {'fused' if fused else 'written out'}, {run}"
        yield Figure(f"{work}, start to exit", cost.seconds, "s")
        yield Figure(f"{work}, peak memory", cost.peak_megabytes, "MB")


def captured(entrants: Entrants) -> Row:
    threads = entrants.threads
    torch.set_num_threads(threads)
    entrants.versions["PyTorch"] = str(torch.__version__)
    entrants.use_empty_cache()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _nanogpt(folder / "small.pt", threads)
        if entrants.stream_mixer:
            yield _stream_mixer(folder / "mixer.pt", entrants.stream_mixer, threads)
        for fused in (True, False):
            yield from _capturing(folder / f"large-{fused}.pt", fused=fused, threads=threads)
