"""Home-trained shapes, with random weights, beside llama.cpp and the usual PyTorch loop."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from contest import Contest, dunnock_run, hold, peak_megabytes, sampled
from llama_cpp import LlamaCpp
from torch.nn import functional

import dunnock
from dunnock.tools.bench import Workloads

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import originals

_TOKENS = 256
_SHAPE = {"n_embd": 384, "n_head": 6, "n_layer": 6, "bias": False}
_CHARACTERS = _SHAPE | {"vocab_size": 65, "block_size": 256}
_EXPERTS = _SHAPE | {"vocab_size": 50304, "block_size": 1024, "n_exp": 8, "top_k": 2, "stride": 2}


def _last_logits(state: dict[str, torch.Tensor], ids: list[int]) -> torch.Tensor:
    """As nanoGPT does it: fused attention, and the head for the last position only."""

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], state[f"{name}.weight"])

    x = state["transformer.wte.weight"][ids] + state["transformer.wpe.weight"][: len(ids)]
    for name in (f"transformer.h.{layer}" for layer in range(_SHAPE["n_layer"])):
        ports = functional.linear(norm(x, f"{name}.ln_1"), state[f"{name}.attn.c_attn.weight"])
        q, k, v = ports.view(1, len(ids), 3, _SHAPE["n_head"], -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x += functional.linear(
            mixed[0].transpose(0, 1).flatten(1), state[f"{name}.attn.c_proj.weight"]
        )
        u, mlp = norm(x, f"{name}.ln_2"), f"{name}.mlp"
        if f"{mlp}.c_fc.weight" in state:
            inner = functional.gelu(functional.linear(u, state[f"{mlp}.c_fc.weight"]))
            x += functional.linear(inner, state[f"{mlp}.c_proj.weight"])
            continue
        scores, chosen = functional.linear(u, state[f"{mlp}.router.w_g.weight"]).topk(2)
        for expert in chosen.unique():  # each on its own tokens only
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            inner = functional.gelu(u[rows] @ state[f"{mlp}.experts.c_fc"][expert])
            result = inner @ state[f"{mlp}.experts.c_proj"][expert]
            x[rows] += scores.softmax(-1)[rows, ranks, None] * result
    return functional.linear(norm(x[-1], "transformer.ln_f"), state["lm_head.weight"])


@torch.inference_mode()
def _uncached(state: dict[str, torch.Tensor], tokens: int) -> float:
    ids, started = [0], time.perf_counter()
    for _ in range(tokens):
        ids.append(sampled(_last_logits(state, ids)))
    return tokens / (time.perf_counter() - started)


def _save(folder: Path, config: dict[str, object], **entries: object) -> originals.Original:
    original = originals.Original(originals.nanogpt, **config)
    originals.save_nanogpt(folder / "ckpt.pt", original, **entries)
    originals.save_meta(folder / "meta.pkl", [chr(65 + n) for n in range(config["vocab_size"])])
    return original


def _against_pytorch(work: str, folder: Path, config: dict[str, object], threads: int) -> Contest:
    original = _save(folder, config)
    expected = torch.tensor(original.logits([1, 2, 3])[-1])
    torch.testing.assert_close(_last_logits(original.state, [1, 2, 3]), expected, atol=1e-3, rtol=0)
    model = dunnock.load(folder, bits=8, threads=threads, settings={"activation": "gelu"})
    tokens = min(_TOKENS, model.info.context - 1)
    ours = partial(Workloads(model).decode, tokens)
    return Contest(work, "PyTorch, uncached", ours, [partial(_uncached, original.state, tokens)])


def _bitnet(folder: Path, threads: int) -> Contest:
    original = originals.Original(
        originals.bitnet, variant="A", exported=True, sizes=(40, 64, 192, 1024, 1024)
    )
    table = originals.save_meta(folder / "table.pkl", [chr(n) for n in range(1024)])
    path = originals.save_base3(original, folder / "bitnet.bin")
    model = dunnock.load(path, table, threads=threads, settings={"n_head": 2})
    peers = [LlamaCpp(count) for count in {1, threads}]
    same_shape = peers[0].random_model(40, 64, 192, 2, 1024)
    return Contest(
        "BitNet, 40 x 64",
        "llama.cpp Q4_0",
        partial(Workloads(model).decode, _TOKENS),
        [
            partial(p.single, same_shape, flash, new=_TOKENS)
            for p in peers
            for flash in (True, False)
        ],
    )


def _seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _start_up(folder: Path, rounds: int) -> None:
    _save(folder, _CHARACTERS | {"n_embd": 96, "n_head": 4, "n_layer": 3})
    commands = dunnock_run(folder, "A", "-n", 1), [sys.executable, "-c", "import torch"]
    times = [[_seconds(command) for command in commands] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"| A one-token run of a 3 x 96 nanoGPT, start to exit | {ours:.2f} s |")
    print(f"| `import torch`, start to exit | {theirs:.2f} s |")


def _memory(folder: Path) -> None:
    config = _EXPERTS | {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_exp": 1}
    moments = [torch.zeros(125_000_000) for _ in range(2)]
    weights = _save(folder, config, optimizer={"state": {0: moments}}).state
    size = sum(each.nbytes for name, each in weights.items() if name != "lm_head.weight") / 1e6
    stored = (folder / "ckpt.pt").stat().st_size / 1e6
    peak = peak_megabytes(folder, "A", "-n", 64)
    print(
        f"| Peak memory: a file of {stored:,.0f} MB, {size:.0f} MB of it weights | {peak:.0f} MB |"
    )


def measure(threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    print(
        f"\nHome-trained shapes, {_TOKENS} tokens, {threads} threads; PyTorch {torch.__version__}\n"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hold(
            [
                _bitnet(folder, threads),
                _against_pytorch(
                    "nanoGPT, 6 x 384, 8 bits", folder / "dense", _CHARACTERS, threads
                ),
                _against_pytorch("nanoMoE, 6 x 384, 8 bits", folder / "experts", _EXPERTS, threads),
            ],
            rounds,
        )
        print("\n| Measure | Value |\n|---|---|")
        _start_up(folder / "small", rounds)
        _memory(folder / "large")
