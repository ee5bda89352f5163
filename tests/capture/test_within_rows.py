"""Arithmetic within a position: every op is exact, and the familiar ones are recognised."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dunnock.dtypes import BFLOAT16
from dunnock.plan import Ternary, ops
from support.capturing import WIDTH, Checked

ACTIVATIONS = """elu selu celu leaky_relu relu6 mish softplus softsign logsigmoid tanhshrink
    hardtanh hardsigmoid hardswish softshrink hardshrink"""
MATHS = "sign ceil trunc frac atan sinh cosh exp2 expm1 erf erfc square"
FUNCTIONS = {
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in MATHS.split()},
    "logarithms": lambda x: x.abs().log2() + x.abs().log10() + x.abs().log1p(),
    "powers": lambda x: x**3 + 2**x + x.abs() ** 1.5 + (x.abs() + 1) ** -0.5,
    "remainders": lambda x: x % 0.7 + x.fmod(0.3) + x // 0.5,
    "casts": lambda x: (x * 3).long().float() + x.relu().bool().float() + x.double().float(),
    "logic": lambda x: ((x > 0) ^ (x <= 1) | ~(x != x.round()) & (x >= -1)).float(),
    "clamps": lambda x: x.clamp(-1, 0.5) + x.clamp(min=x.flip(-1)) + torch.min(x, -x),
    "in place": lambda x: x.clone().mul_(2).add_(x, alpha=3).relu_().addcmul_(x, x, value=0.1),
    "log softmax": lambda x: x.log_softmax(-1),
    "softmax over heads": lambda x: x.unflatten(-1, (4, 6)).softmax(-2).flatten(2),
    "spread": lambda x: x / x.std(-1, True, True) + x.var(-1, False, True) + x.norm(1, -1, True),
    "extremes": lambda x: x - x.amin(-1, True) * x.max(-1, True).values + x.argmax(-1, True),
    "sorted": lambda x: x.sort(-1).values + x.gather(-1, x.argsort(-1, descending=True)),
    "sparse": lambda x: torch.zeros_like(x).scatter(-1, x.topk(3).indices, x.topk(3).values),
    "running within a row": lambda x: x.cumsum(-1) + x.tanh().cumprod(-1),
    "sums over a middle axis": lambda x: x.unflatten(-1, (12, 2)).sum(-2).repeat(1, 1, 12),
    "group norm": lambda x: F.group_norm(x[0], 4, torch.arange(24.0), torch.ones(24))[None],
    "cosine": lambda x: x * F.cosine_similarity(x, x.roll(1, -1), -1)[..., None],
    "outer product": lambda x: (x[..., :4, None] @ x[..., None, 4:10]).flatten(2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    assert Checked(lambda _, x: FUNCTIONS[name](x)).captured.context is None


def rms_by_hand(m, x):
    return m.weight("gain", WIDTH) * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())


def gain_in_the_middle(m, x):
    centred = x - x.mean(-1, keepdim=True)
    spread = (x.var(-1, unbiased=False, keepdim=True) + 1e-3).sqrt()
    return m.weight("gain", WIDTH) * centred / spread + m.weight("bias", WIDTH)


def unit_length(_, x):
    return F.normalize(x, dim=-1) * math.sqrt(WIDTH)


@pytest.mark.parametrize(
    ("layer", "centred", "epsilon"),
    [(rms_by_hand, False, 1e-5), (gain_in_the_middle, True, 1e-3), (unit_length, False, 0)],
)
def test_a_norm_by_hand_is_one_op(layer, centred, epsilon):
    checked = Checked(layer)
    (norm,) = checked.ops(ops.Norm)
    assert (norm.centred, norm.epsilon) == (centred, pytest.approx(epsilon, rel=1e-4, abs=1e-12))
    assert checked.kinds["Map"] == 1  # the residual


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: (x - x.mean(-1, keepdim=True)) * 2,
        lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5),
        lambda x: x / x.abs().mean(-1, keepdim=True),
    ],
)
def test_what_is_nearly_a_norm_is_kept_as_written(near_miss):
    assert not Checked(lambda _, x: near_miss(x)).kinds["Norm"]


@pytest.mark.parametrize(
    ("name", "by_hand"),
    [
        ("silu", lambda x: x * x.sigmoid()),
        ("gelu", lambda x: x * (1 + torch.erf(x / math.sqrt(2))) * 0.5),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))),
    ],
)
def test_an_activation_by_hand_is_one_function(name, by_hand):
    (op,) = Checked(lambda m, x: by_hand(m.linear("up", x))).ops(ops.Map)
    assert [each.function for each in op.program] == [name, "add"]


def test_rounded_inputs_to_ternary_weights_are_one_linear():
    def layer(m, x):
        weight = m.weight("w", WIDTH, WIDTH)
        step, unit = weight.abs().mean(), x.abs().amax(-1, True).clamp(min=1e-5) / 127
        trits = (weight / step).round().clamp(-1, 1) * step
        return F.linear(x + ((x / unit).round() * unit - x), weight + (trits - weight))

    checked = Checked(layer)
    assert isinstance(checked.ops(ops.Linear)[0].matrix, Ternary)
    assert not checked.kinds["Reduce"]


def test_a_matrix_that_is_used_again_is_kept_once():
    def layer(m, x):
        x = m.linear("again", m.linear("again", x).relu())
        return F.linear(x, m.embed.weight)[..., :WIDTH]

    checked = Checked(layer)
    first, second, tied, _ = checked.ops(ops.Linear)
    assert first.matrix is second.matrix
    assert tied.matrix is checked.ops(ops.Lookup)[0].matrix


@pytest.mark.parametrize(("saved", "kept"), [(torch.bfloat16, BFLOAT16), (torch.half, np.float16)])
def test_weights_that_were_saved_narrow_stay_narrow(saved, kept):
    def layer(m, x):
        return m.part("narrow", lambda: nn.Linear(WIDTH, WIDTH).to(saved).float())(x)

    assert [op.matrix.dtype for op in Checked(layer).ops(ops.Linear)] == [kept, np.float32]
