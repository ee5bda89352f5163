"""Hand-built plans against a module: the right ones pass, and no wrong one does."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from dunnock import plan
from dunnock.backends.module import Caller
from dunnock.backends.module.comparing import distances
from dunnock.backends.native import NativeBackend
from dunnock.loading.running import new_scheduler
from dunnock.loading.verification import verify
from dunnock.usercode.model import UserModel

ROWS, CONTEXT, HEADS, WINDOW, EXPERTS = 80, 96, 2, 70, 6


class Ternary(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-1, 2, (width, width)).float())
        self.scale = width**-0.5

    def forward(self, x):
        unit = x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
        return (x / unit).round() * unit @ self.weight.T * self.scale


class Toy(nn.Module):
    def __init__(self, kind, width=32, depth=2, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.kind = kind
        layer = Ternary if kind == "rounds" else lambda n: nn.Linear(n, n, bias=False)
        self.tokens, self.places = nn.Embedding(ROWS, width), nn.Embedding(CONTEXT, width)
        names = ["q", "k", "v", "up", "down", *(f"expert{n}" for n in range(EXPERTS))]
        self.blocks = nn.ModuleList(
            nn.ModuleDict({name: layer(width) for name in names}) for _ in range(depth)
        )
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.head = nn.Linear(width, ROWS, bias=False)

    def forward(self, ids):
        at = torch.arange(len(ids))
        seen = (at[:, None] >= at) & (at[:, None] - at < WINDOW)
        x = self.tokens(ids) + self.places(at)
        for block in self.blocks:
            u = nn.functional.rms_norm(x, x.shape[1:], eps=1e-5)
            q, k, v = (block[p](u).unflatten(1, (HEADS, -1)).transpose(0, 1) for p in "qkv")
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, seen)
            x = x + mixed.transpose(0, 1).flatten(1)
            if self.kind == "routes":
                every = torch.stack([block[f"expert{n}"](x) for n in range(EXPERTS)])
                x = x + every[self.router(x).argmax(-1), at]
            x = x + block["down"](nn.functional.gelu(block["up"](x)))
        return self.head(x)


def plan_of(toy, window=WINDOW, activation="gelu", wrong_place=None, wrong_expert=None):
    def matrix(layer):
        weight = layer.weight.detach().numpy().copy()
        if isinstance(layer, Ternary):
            codes = weight.astype(np.int8)
            return plan.Ternary(codes.shape, lambda start, stop: codes[start:stop], layer.scale)
        return plan.Floats((weight,))

    places = matrix(toy.places)
    if wrong_place is not None:
        places.parts[0][wrong_place] = 0
    x = plan.lookup(matrix(toy.tokens), plan.token()) + plan.lookup(places, plan.position())
    for channel, block in enumerate(toy.blocks):
        u = plan.rms_norm(x, None, 1e-5)
        q, k, v = (plan.linear(u, matrix(block[p])).reshape(HEADS, -1) for p in "qkv")
        x += plan.attention(q, k, v, channel=channel, window=window).reshape(-1)
        if toy.kind == "routes":
            experts = [matrix(block[f"expert{n * (n != wrong_expert)}"]) for n in range(EXPERTS)]
            _, choice = plan.top_k(plan.linear(x, matrix(toy.router)), 1)
            x += plan.experts(x, choice, experts).reshape(-1)
        inner = plan.apply(activation, plan.linear(x, matrix(block["up"])))
        x += plan.linear(inner, matrix(block["down"]))
    return plan.Plan({"logits": plan.head(x, matrix(toy.head))})


def verdict(toy, candidate, *, all_positions=True, forward=None):
    def logits(ids):
        return (forward or toy)(ids[0])[0 if all_positions else -1 :]

    caller = Caller(UserModel(toy, "Toy", logits, all_positions, ROWS, CONTEXT), 1)
    return verify(candidate, new_scheduler(candidate, NativeBackend(1), CONTEXT), caller, CONTEXT)


@pytest.mark.parametrize("all_positions", [True, False])
@pytest.mark.parametrize("kind", ["smooth", "rounds", "routes"])
def test_a_right_plan_passes(kind, all_positions):
    for seed in range(3):
        toy = Toy(kind, seed=seed)
        assert verdict(toy, plan_of(toy), all_positions=all_positions).matches


def on_ties(toy):
    """Puts the first layer's inputs halfway between two of its 8-bit levels.

    Returns a twin whose embedding is off by a millionth, at random to either side. Whichever way
    a CPU breaks the toy's ties, the twin breaks half of them the other way.
    """
    level = 2**-6
    with torch.no_grad():
        for table in (toy.tokens.weight, toy.places.weight):
            table.copy_(torch.randint(-60, 60, table.shape) * level)
        toy.tokens.weight += level / 2
        toy.tokens.weight[:, 0], toy.places.weight[:, 0] = 127 * level, 0
        twin = copy.deepcopy(toy)
        signs = torch.randn_like(toy.tokens.weight).sign()
        twin.tokens.weight[:, 1:] += signs[:, 1:] * 127 * level * 1e-6
    return twin


def test_a_right_plan_passes_although_most_of_its_rows_hold_a_flipped_rounding():
    toy = Toy("rounds", width=128)
    twin = on_ties(toy)
    agreement = verdict(toy, plan_of(twin))
    assert agreement.median > 1e-3
    assert agreement.matches
    assert not verdict(toy, plan_of(twin, activation="relu")).matches
    assert not verdict(toy, plan_of(twin, wrong_place=90)).matches


@pytest.mark.parametrize("all_positions", [True, False])
@pytest.mark.parametrize("kind", ["smooth", "rounds", "routes"])
@pytest.mark.parametrize(
    "fault",
    [
        {"window": None},
        {"window": WINDOW + 1},
        {"activation": "silu"},
        {"wrong_place": CONTEXT - 1},
    ],
)
def test_a_wrong_plan_fails(kind, fault, all_positions):
    toy = Toy(kind)
    assert not verdict(toy, plan_of(toy, **fault), all_positions=all_positions).matches


def test_even_the_other_gelu_fails():
    toy = Toy("smooth")
    with torch.no_grad():
        toy.blocks[0]["up"].weight *= 4
        toy.blocks[0]["down"].weight *= 4
    assert not verdict(toy, plan_of(toy, activation="gelu_tanh")).matches


def test_one_wrong_expert_fails():
    toy = Toy("routes")
    for expert in range(1, EXPERTS):
        assert not verdict(toy, plan_of(toy, wrong_expert=expert)).matches


def test_the_worst_position_is_named():
    toy = Toy("smooth")
    assert verdict(toy, plan_of(toy, wrong_place=61)).worst_position == 61


def test_a_module_that_depends_on_its_length_fails():
    """A whole run matches the plan on every row, but no shorter one does."""
    toy = Toy("smooth")
    assert not verdict(toy, plan_of(toy), forward=lambda ids: toy(ids) * len(ids) / CONTEXT).matches


def test_masked_tokens_hide_no_difference_and_make_none():
    expected = np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32)
    expected[:, :3] = [-np.inf, -1e9, -1e4]
    found = expected.copy()
    found[0, 1] += 64
    found[1, 9] += 0.5
    found[2, 0] = 0
    found[3, 9] = np.nan
    same, off, unmasked, unsound = distances(found, expected)
    assert (same, unsound) == (0, np.inf)
    assert 0.4 < off < 0.6
    assert unmasked > 50
