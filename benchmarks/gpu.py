"""Dunnock on a GPU, in turns with transformers' generate, eager and compiled with a static cache.

It needs no network: the model is a random one of SmolLM2-135M's shape. To try it without a GPU:

    python benchmarks/gpu.py --device cpu --dtype float32 --layers 2 --tokens 16 --cache-mb 64
"""

import argparse
import random
import resource
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from commands import say
from contest import Contest, Rival, hold
from results import Comparison, Figure, Results

import dunnock
from dunnock.backends.torch import best_gpu
from dunnock.loading import checked_runtime
from dunnock.plan import PAGE_POSITIONS
from dunnock.tools.bench import Workloads

_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100_000,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
_TOKENS = 128
_PROMPT_TOKENS = 512
_SEQUENCES = 64
_TARGETS = {1: (8, 1), _SEQUENCES: (4, None)}  # by sequences: times eager, and times compiled
_MOST_WORKING_MB = 1000
_WARM_UPS = 3  # torch.compile runs, then records, and only then replays


class _Transformers:
    def __init__(self, folder: Path, place: torch.device, dtype: str, *, compiled: bool) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._model, self._compiled = model.to(place), compiled
        self._caches: dict[tuple[int, int], transformers.StaticCache] = {}
        if compiled:
            config = transformers.CompileConfig(dynamic=False)  # each batch gets its own kernels
            config._compile_all_devices = True
            model.generation_config.compile_config = config

    def _static_cache(self, sequences: int, length: int) -> transformers.StaticCache:
        """Left to itself, generate makes a new one, and its CUDA graphs must be recorded again."""
        new = transformers.StaticCache(config=self._model.config, max_cache_len=length)
        cache = self._caches.setdefault((sequences, length), new)
        cache.reset()
        return cache

    def speed(self, sequences: int, prompt: int, new: int) -> float:
        """Tokens a second that pass through the model, decoding greedily."""
        ids = torch.randint(_SMOLLM2["vocab_size"], (sequences, prompt), device=self._model.device)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new}
        if self._compiled:
            options["past_key_values"] = self._static_cache(sequences, prompt + new)
        started = time.perf_counter()
        done = self._model.generate(ids, do_sample=False, **options).cpu()
        seconds = time.perf_counter() - started
        assert done.shape == (sequences, prompt + new)
        assert hasattr(self._model, "_compiled_call") == self._compiled
        return sequences * (prompt + new - 1) / seconds

    @torch.no_grad()
    def logprobs(self, prompt: list[int], tokens: list[int]) -> torch.Tensor:
        ids = torch.tensor([prompt + tokens], device=self._model.device)
        logits = self._model(ids).logits[0, len(prompt) - 1 : -1].float().cpu()
        return logits.log_softmax(-1)[range(len(tokens)), tokens]


def _save_random(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_SMOLLM2 | {"num_hidden_layers": layers})
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


class _Numbers:
    """A tokenizer of the model's size, so that every logit is sampled from."""

    vocab_size = _SMOLLM2["vocab_size"]

    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return "".join(f" {each}" for each in ids)


def _prompt(length: int) -> list[int]:
    return random.choices(range(_SMOLLM2["vocab_size"]), k=length)


def _fill_cache(model: dunnock.Model) -> None:
    """One text of the whole context, and then as many as a step takes. Each fills what it can."""
    pages = model._speaker.scheduler.pool.limit
    for sequences in (1, _SEQUENCES):
        share = pages // sequences * PAGE_POSITIONS
        if (length := min(share, model.info.context) - 8) > 0:
            model.batch([_prompt(length) for _ in range(sequences)], max_tokens=8)


def _memory(model: dunnock.Model, place: torch.device, dtype: str, cache_mb: int) -> list[Figure]:
    """To be called before any peer is loaded."""
    if place.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        return [Figure("Peak memory of the whole process, with a full cache", peak / 1e6, "MB")]
    if place.type == "cuda":  # without the driver's own context, which PyTorch cannot count
        held, limit = torch.cuda.max_memory_reserved(place), _MOST_WORKING_MB
    else:  # MPS keeps no peak
        held, limit = torch.mps.driver_allocated_memory(), None
    expected = model.info.parameters * getattr(torch, dtype).itemsize + (cache_mb << 20)
    return [
        Figure("Device memory, with a full cache", held / 1e6, "MB"),
        Figure("Beyond the weights and the cache's limit", (held - expected) / 1e6, "MB", limit),
    ]


def _agreement(model: dunnock.Model, peer: _Transformers, tokens: int) -> Figure:
    """Speed means nothing if the replayed steps are wrong."""
    text = model.generate(prompt := _prompt(40), max_tokens=tokens, logprobs=0)
    ours = torch.tensor([each.logprob for each in text.logprobs])
    gap = (ours - peer.logprobs(prompt, text.tokens)).abs().max().item()
    return Figure("Largest gap from transformers in a token's log-probability", gap, "nats")


def _held(contest: Contest, rounds: int) -> list[Comparison]:
    say(f"{contest.work}: warming up")
    theirs = [measure for rival in contest.rivals for measure in rival.settings.values()]
    for measure in [contest.ours, *theirs] * _WARM_UPS:
        measure()
    return hold(contest, rounds)


def _measure(arguments: argparse.Namespace, folder: Path) -> Results:
    name, dtype, tokens = arguments.device, arguments.dtype, arguments.tokens
    place = checked_runtime("torch", device=name, dtype=dtype).device.place
    hardware = f", {torch.cuda.get_device_name(place)}" if place.type == "cuda" else ""
    results = Results(
        {
            "Model": f"random, of SmolLM2-135M's width, {arguments.layers} layers",
            "Device": f"{place}{hardware}, in {dtype}",
            "Rounds": str(arguments.rounds),
            "Tokens decoded": str(tokens),
            "PyTorch": torch.__version__,
            "transformers": transformers.__version__,
        }
    )
    is_full_size = (arguments.layers, tokens) == (_SMOLLM2["num_hidden_layers"], _TOKENS)
    has_targets = (place.type, dtype) == ("cuda", "bfloat16") and is_full_size

    _save_random(folder, arguments.layers)
    settings = {"backend": "torch", "device": name, "dtype": dtype, "cache_mb": arguments.cache_mb}
    model = dunnock.load(folder, _Numbers(), **settings)
    ours = Workloads(model)
    say("Filling the cache")
    ours.decode(tokens, _SEQUENCES)
    _fill_cache(model)
    results.figures += _memory(model, place, dtype, arguments.cache_mb)

    eager = _Transformers(folder, place, dtype, compiled=False)
    results.figures.append(_agreement(model, eager, tokens))
    peers = {"eager": eager}
    if not arguments.no_compiled:
        peers["compiled, static cache"] = _Transformers(folder, place, dtype, compiled=True)
    contests = []
    for sequences, targets in _TARGETS.items():
        rivals = [
            Rival(
                "transformers",
                {setting: partial(peer.speed, sequences, 1, tokens)},
                target if has_targets else None,
            )
            for (setting, peer), target in zip(peers.items(), targets, strict=False)
        ]
        work = f"Decode, {sequences} at once"
        contests.append(Contest(work, partial(ours.decode, tokens, sequences), rivals))
    rival = Rival("transformers", {"eager": partial(eager.speed, 1, _PROMPT_TOKENS, 1)})
    work = f"Prefill of {_PROMPT_TOKENS} tokens"
    contests.append(Contest(work, partial(ours.prefill, _PROMPT_TOKENS), [rival]))
    results.comparisons = {each.work: _held(each, arguments.rounds) for each in contests}
    return results


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default=best_gpu(), help="cuda, cuda:N, mps or cpu; by default the GPU")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    add("--layers", type=_count, default=_SMOLLM2["num_hidden_layers"])
    add("--tokens", type=_count, default=_TOKENS, help="that each sequence decodes")
    add("--rounds", type=_count, default=5)
    add("--cache-mb", type=_count, default=2048, help="which is filled, to measure memory")
    add("--no-compiled", action="store_true", help="leave out the peer that takes minutes to start")
    arguments = parser.parse_args()
    if arguments.device is None:
        parser.error("PyTorch finds no GPU. --help shows how to try this on the CPU.")
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2, as transformers' first step is its prefill.")
    return arguments


def main() -> None:
    arguments = _arguments()
    warnings.filterwarnings("ignore", "`past_key_values`")  # the name that all of version 5 takes
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(_measure(arguments, Path(folder)).markdown())
    except dunnock.DunnockError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
