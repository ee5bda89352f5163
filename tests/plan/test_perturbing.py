"""The sites that `perturb` finds, against PyTorch modules with noise placed by hand."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import dunnock
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.capture import capture
from dunnock.plan import Plan, ops
from dunnock.plan.passes import optimise
from dunnock.plan.perturbing import perturb
from dunnock.plan.turning import Noise, Site, draws
from support.capturing import CONTEXT, HEADS, ROWS, WIDTH, merged, past, user_model
from support.models import random_ids, reference_logits, save_random
from support.noise import run_noised

SIZE = WIDTH // HEADS


class Hand:
    """Turns vectors with the product's random numbers, once it has been dosed."""

    def __init__(self):
        self.noise = None

    def dose(self, sites):
        self.sites, self.used = sites, set()
        self.layers = len({site.depth for site in sites})
        self.noise = Noise(77, np.linspace(0.5, 1, len(sites)).tolist())

    def __call__(self, x, kind, layer=0, first_head=0, undo=lambda r: r):
        """`x` is [1, heads, T, size], or [1, T, size]."""
        if self.noise is None:
            return x
        site = self.sites.index(Site(kind, layer / self.layers))
        self.used.add(site)
        *_, length, size = x.shape
        drawn = [
            draws(self.noise.key, position, site, first_head + head, size)
            for head in range(x.numel() // length // size)
            for position in range(length)
        ]
        shares, r = (torch.tensor(np.array(each)).float() for each in zip(*drawn, strict=True))
        angle = shares.reshape(*x.shape[:-1], 1) * self.noise.doses[site]
        r, unit = undo(r.reshape(x.shape)), F.normalize(x, dim=-1)
        u = F.normalize(r - unit * (r * unit).sum(-1, keepdim=True), dim=-1)
        y = x * angle.cos() + x.norm(dim=-1, keepdim=True) * u * angle.sin()
        return torch.cat([x[..., :6, :], y[..., 6:, :]], -2)


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2"])
def test_families_against_transformers(tmp_path, model_type, backend):
    module = save_random(tmp_path, model_type, **{"head_dim": 12} if model_type == "qwen3" else {})
    scheduler = dunnock.load(tmp_path, "bytes", backend=backend)._speaker.scheduler
    ids, hand, heads = random_ids(30), Hand(), module.config.num_attention_heads
    hand.dose(scheduler.perturbed.sites)

    def unrotated(r):
        cos, sin = module.model.rotary_emb(r, torch.arange(len(ids))[None])
        low, high = r.chunk(2, -1)
        return r * cos - torch.cat([-high, low], -1) * sin

    def by_head(x, *where, **undo):
        split = x.reshape(1, len(ids), heads, -1).transpose(1, 2)
        return merged(hand(split, *where, **undo)).reshape(x.shape)

    def hook(n, norm, queries, output):
        def turn_queries(_, __, y):
            if model_type != "gpt2":  # before RoPE, towards the direction that RoPE makes the draw
                return by_head(y, "Q", n, undo=unrotated)
            q, k, v = y.chunk(3, -1)
            return torch.cat([by_head(q, "Q", n), k, v], -1)

        norm.register_forward_hook(lambda _, __, y: hand(y, "H", n))
        queries.register_forward_hook(turn_queries)
        output.register_forward_pre_hook(lambda _, x: by_head(x[0], "A", n))

    for n, block in enumerate(
        module.transformer.h if model_type == "gpt2" else module.model.layers
    ):
        if model_type == "gpt2":
            hook(n, block.ln_1, block.attn.c_attn, block.attn.c_proj)
        else:
            attention = block.self_attn
            queries = getattr(attention, "q_norm", attention.q_proj)
            hook(n, block.input_layernorm, queries, attention.o_proj)

    span = (ids, 0, [0], len(ids), 0, 0)
    found = scheduler.perturbed.run(scheduler._cache, [span], [hand.noise])["logits"]
    np.testing.assert_allclose(found, reference_logits(module, ids), atol=1e-4)
    assert len(hand.used) == len(hand.sites) == 6


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def softened(x, scores):
    return scores.masked_fill(~past(x), -math.inf).softmax(-1)


def attend(turn, q, k, v, layer=0):
    mixed = F.scaled_dot_product_attention(turn(q, "Q", layer), k, v, is_causal=True)
    return turn(mixed, "A", layer)


def mlp(m, x):
    return m.linear("down", m.linear("up", x, 2 * WIDTH).relu())


def straight_from_the_stream(m, x, turn):
    return merged(attend(turn, *m.qkv(turn(x, "H"))))


def norms_after_each_sum(m, x, turn):
    for layer in range(2):
        x = norm(x + m.linear("o", merged(attend(turn, *m.qkv(turn(x, "H", layer)), layer))))
        x = norm(x + mlp(m, x))
    return x


def an_mlp_beside_it(m, x, turn):
    u = norm(x)
    return m.linear("o", merged(attend(turn, *m.qkv(turn(u, "H"))))) + mlp(m, u)


def no_residual_stream(m, x, turn):
    y = x
    for layer in range(2):
        y = mlp(m, merged(attend(turn, *m.qkv(turn(norm(y), "H", layer)), layer)))
    return y


def values_added_back(m, x, turn):
    q, k, v = m.linear("qkv", turn(norm(x), "H"), 3 * WIDTH).chunk(3, -1)
    split = (each.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for each in (q, k, v))
    return m.linear("o", merged(attend(turn, *split)) + v)


def values_of_the_first_layer_and_a_gate(m, x, turn):
    first = None
    for layer in range(2):
        u = turn(norm(x), "H", layer)
        q, k, v = (m.heads(f"{name}{layer}", u) for name in "qkv")
        first = v if first is None else first
        v = v + first * m.linear("gate", u[..., :8], HEADS).sigmoid().mT[..., None]
        x = x + m.linear("o", merged(attend(turn, q, k, v, layer)))
    return x


def latent(m, x, turn):
    u = turn(norm(x), "H")
    small, shared = m.linear("kv", u, 8 + SIZE).split([8, SIZE], -1)
    k, v = (m.heads(name, norm(small)) for name in "kv")
    q = m.linear("q", norm(m.linear("narrow", u, 10)), 2 * WIDTH)
    k = torch.cat([k, shared[:, None].expand_as(k)], -1)
    return m.linear("o", merged(attend(turn, q.unflatten(-1, (HEADS, -1)).transpose(1, 2), k, v)))


def differential(m, x, turn):
    u = turn(norm(x), "H")
    minor, major = (  # in the order that the plan runs them, which numbers their heads
        softened(x, turn(m.heads(f"q{n}", u), "Q", 0, n * HEADS) @ m.heads(f"k{n}", u).mT)
        for n in range(2)
    )
    return m.linear("o", merged(turn((major - 0.4 * minor) @ m.heads("v", u), "A")))


def capped_heads_one_at_a_time(m, x, turn):
    u = turn(norm(x), "H")

    def head(n):
        q, k, v = (m.linear(f"{name}{n}", u, SIZE) for name in "qkv")
        return turn(softened(x, (turn(q, "Q", 0, n) @ k.mT).tanh()) @ v, "A", 0, n)

    return m.linear("o", torch.cat([head(n) for n in range(HEADS)], -1))


def gated_decay(m, x, turn):
    u = turn(norm(x), "H")
    q, k, v = m.qkv(u)
    total = F.logsigmoid(m.linear("forget", u, HEADS)).cumsum(1).mT
    decay = (total[..., None] - total[..., None, :]).masked_fill(~past(x), -math.inf).exp()
    return merged(turn((turn(q, "Q") @ k.mT * decay) @ v, "A"))


def queries_that_are_keys(m, x, turn):
    q, _, v = m.qkv(turn(norm(x), "H"))
    return merged(attend(turn, q, q, v))


def a_mean_of_the_stream(m, x, turn):
    x = x + mlp(m, x)
    return turn(softened(x, torch.zeros(x.shape[1], x.shape[1])) @ x, "A") + x


@pytest.mark.parametrize(
    "layer",
    [
        straight_from_the_stream,
        norms_after_each_sum,
        an_mlp_beside_it,
        no_residual_stream,
        values_added_back,
        values_of_the_first_layer_and_a_gate,
        latent,
        differential,
        capped_heads_one_at_a_time,
        gated_decay,
        queries_that_are_keys,
        a_mean_of_the_stream,
    ],
)
def test_captured_models_against_themselves(layer):
    hand, ids = Hand(), random_ids(CONTEXT, ROWS)
    model = user_model(lambda m, x: layer(m, x, hand))
    if layer is no_residual_stream:
        m = model.module
        m.forward = lambda ids: m.head(layer(m, m.embed(ids), hand))
    plain = optimise(Plan({"logits": capture(model, CONTEXT).logits}))
    perturbed, sites = perturb(plain)
    hand.dose(sites)
    with torch.no_grad():
        expected = model.logits(torch.tensor(ids)[None]).numpy()
    assert len(hand.used) == len(sites)
    assert perturbed.layout == plain.layout
    for backend in (NativeBackend(2), NumpyBackend()):
        found = run_noised(backend, perturbed, ids, hand.noise)
        assert np.abs(found - expected).max() < 2e-5 * np.abs(expected).max()
        sober = [run_noised(backend, each, ids, None).tobytes() for each in (perturbed, plain)]
        assert sober[0] == sober[1]
    # A matrix is read twice only if some of its rows must stay clean.
    products = [Counter(type(x.op) for x in p.values)[ops.Linear] for p in (perturbed, plain)]
    assert products[0] - products[1] == (layer is an_mlp_beside_it)
