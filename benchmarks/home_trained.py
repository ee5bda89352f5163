"""Home-trained shapes, with random weights, beside the usual PyTorch loop."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from commands import cost_of, dunnock_run
from contest import Contest, Rival, Row
from entrants import Entrants
from own_loop import own_loop
from results import Figure
from torch.nn import functional

import dunnock
from dunnock.tools.bench import Workloads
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
    theirs = partial(own_loop, partial(_last_logits, original.state), tokens)
    return Contest(work, ours, [Rival("PyTorch, uncached", {"": theirs})])


def _start_up(folder: Path) -> Contest:
    _save(folder, _CHARACTERS | {"n_embd": 96, "n_head": 4, "n_layer": 3})
    importing = {"": lambda: cost_of(sys.executable, "-c", "import torch").seconds}
    return Contest(
        "One token of a 3 x 96 nanoGPT, start to exit",
        lambda: cost_of(*dunnock_run(folder, "A", "-n", 1)).seconds,
        [Rival("`import torch`", importing)],
        "s",
    )


def _memory(folder: Path) -> Figure:
    config = _EXPERTS | {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_exp": 1}
    moments = [torch.zeros(125_000_000) for _ in range(2)]
    weights = _save(folder, config, optimizer={"state": {0: moments}}).state
    size = sum(each.nbytes for name, each in weights.items() if name != "lm_head.weight") / 1e6
    stored = (folder / "ckpt.pt").stat().st_size / 1e6
    peak = cost_of(*dunnock_run(folder, "A", "-n", 64)).peak_megabytes
    work = f"Peak memory: a file of {stored:,.0f} MB, {size:.0f} MB of it weights"
    return Figure(work, peak, "MB")


def home_trained(entrants: Entrants) -> Row:
    threads = entrants.threads
    torch.set_num_threads(threads)
    entrants.versions["PyTorch"] = str(torch.__version__)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield _against_pytorch("nanoGPT, 6 x 384, 8 bits", folder / "dense", _CHARACTERS, threads)
        yield _against_pytorch("nanoMoE, 6 x 384, 8 bits", folder / "experts", _EXPERTS, threads)
        yield _start_up(folder / "small")
        yield _memory(folder / "large")
