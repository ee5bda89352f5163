"""However attention is spelled, it becomes the one op, and as plain a one as it can."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dunnock.plan import ops
from support.capturing import HEADS, WIDTH, Checked, merged, past

SIZE = WIDTH // HEADS


def distances(x):
    steps = torch.arange(x.shape[1])
    return steps[:, None] - steps


def softened(x, scores, fill=-math.inf):
    return scores.masked_fill(~past(x), fill).softmax(-1)


def fused(m, x):
    return merged(F.scaled_dot_product_attention(*m.qkv(x), is_causal=True))


def additive_mask(m, x):
    q, k, v = m.qkv(x)
    return merged((q @ k.mT / 3 + ~past(x) * -1e4).softmax(-1) @ v)


def masked_in_place_then_scaled(m, x):
    q, k, v = m.qkv(x)
    scores = torch.bmm(q[0], k[0].mT)
    scores.masked_fill_(~past(x), -1e9)
    scores /= 3
    return merged(torch.bmm(scores.softmax(2), v[0])[None])


def masked_by_assignment(m, x):
    q, k, v = m.qkv(x)
    scores = q @ k.mT
    scores[:, :, ~past(x)] = -math.inf
    return merged(scores.softmax(-1) @ v)


def keys_first(m, x):
    q, k, v = m.qkv(x)
    weights = torch.where(past(x).T, k @ q.mT, -math.inf).softmax(-2)
    return merged((v.mT @ weights).mT)


def heads_last(m, x):
    q, k, v = (each.transpose(1, 2) for each in m.qkv(x))
    scores = torch.einsum("bihd,bjhd->bijh", q, k).masked_fill(~past(x)[..., None], -math.inf)
    return torch.einsum("bijh,bjhd->bihd", scores.softmax(2), v).flatten(2)


def softmax_by_hand(m, x):
    q, k, v = m.qkv(x)
    scores = (q @ k.mT).masked_fill(~past(x), -math.inf)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return merged(weights / weights.sum(-1, keepdim=True) @ v)


def one_head_at_a_time(m, x):
    def head(n):
        q, k, v = (m.linear(f"{name}{n}", x, SIZE) for name in "qkv")
        return softened(x, q @ k.mT) @ v

    return torch.cat([head(n) for n in range(HEADS)], -1)


def multihead_layer(m, x):
    layer = m.part("layer", lambda: nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))
    return layer(x, x, x, attn_mask=~past(x))[0]


def through_its_own_cache(m, x):
    q, k, v = m.qkv(x)
    cache = torch.zeros(2, 1, 100, HEADS, SIZE)
    cache[0, :, : x.shape[1]], cache[1, :, : x.shape[1]] = k.transpose(1, 2), v.transpose(1, 2)
    k, v = cache[:, :, : x.shape[1]].transpose(2, 3)
    return merged(softened(x, q @ k.mT) @ v)


def two_products(m, x):
    q, k, v = m.qkv(x)
    scores = q @ k.mT / 2 + m.heads("q2", x) @ m.heads("k2", x, 1).mT
    return merged(softened(x, scores) @ v)


def differential(m, x):
    q, k, v = m.qkv(x)
    weights = softened(x, q @ k.mT)
    difference = weights[:, ::2] - m.weight("share", 2, 1, 1) * weights[:, 1::2]
    return merged(difference @ torch.cat([v[:, ::2], v[:, 1::2]], -1))


@pytest.mark.parametrize(
    "layer",
    [
        fused,
        additive_mask,
        masked_in_place_then_scaled,
        masked_by_assignment,
        keys_first,
        heads_last,
        softmax_by_hand,
        one_head_at_a_time,
        multihead_layer,
        through_its_own_cache,
        two_products,
    ],
)
def test_a_spelling_of_plain_attention(layer):
    (op,) = Checked(layer).ops(ops.Attention)
    assert (op.scoring, op.window) == (None, None)


def test_a_difference_of_two_softmaxes_is_two_attentions():
    assert [op.scoring for op in Checked(differential).ops(ops.Attention)] == [None, None]


def repeated(m, x):
    k, v = (m.heads(name, x, 2).repeat_interleave(2, 1) for name in "kv")
    return merged(softened(x, m.heads("q", x) @ k.mT) @ v)


def grouped_by_flag(m, x):
    q, k, v = m.heads("q", x), m.heads("k", x, 2), m.heads("v", x, 2)
    return merged(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))


def grouped_by_einsum(m, x):
    q, k, v = m.heads("q", x).unflatten(1, (2, 2)), m.heads("k", x, 2), m.heads("v", x, 2)
    weights = softened(x, torch.einsum("bghid,bgjd->bghij", q, k))
    return merged(torch.einsum("bghij,bgjd->bghid", weights, v).flatten(1, 2))


@pytest.mark.parametrize("layer", [repeated, grouped_by_flag, grouped_by_einsum])
def test_shared_keys_are_cached_once(layer):
    (channel,) = Checked(layer).plan.layout.channels
    assert channel.heads == 2


def test_a_window_longer_than_the_first_short_run_is_found():
    def layer(m, x):
        seen = past(x) & (distances(x) < 33)
        return merged(F.scaled_dot_product_attention(*m.qkv(x), attn_mask=seen))

    (op,) = Checked(layer).ops(ops.Attention)
    assert (op.window, op.scoring) == (33, None)


def capped(m, x):
    q, k, v = m.qkv(x)
    return merged(softened(x, 2 * torch.tanh(q @ k.mT / 2)) @ v)


def learned_bias_by_distance(m, x):
    q, k, v = m.qkv(x)
    return merged(
        softened(x, q @ k.mT + m.weight("bias", HEADS, 8)[:, distances(x).clamp(0, 7)]) @ v
    )


def bias_by_key_position(m, x):
    q, k, v = m.qkv(x)
    bias = m.weight("slopes", HEADS, 1, 1) * torch.arange(x.shape[1]) / 8
    return merged(softened(x, q @ k.mT + bias) @ v)


def blocks(m, x):
    block = torch.arange(x.shape[1]) // 8
    seen = past(x) & (block[:, None] == block)
    return merged(F.scaled_dot_product_attention(*m.qkv(x), attn_mask=seen))


def padding_mask(m, x):
    q, k, v = m.qkv(x)
    kept = m.ids != 0
    kept[:, 0] = True
    return merged(
        (q @ k.mT).masked_fill((kept[:, None, None] & past(x)) == 0, -1e9).softmax(-1) @ v
    )


def padding_in_a_layer(m, x):
    layer = m.part("layer", lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, 32, batch_first=True))
    padding = m.ids == 0
    padding[:, 0] = False
    return layer(x, ~past(x), padding)


def a_window_or_another_document(m, x):
    document = torch.isin(m.ids, torch.tensor([0, 1])).cumsum(1)
    seen = past(x) & ((distances(x) < 3) | (document != document.T))
    return merged(F.scaled_dot_product_attention(*m.qkv(x), attn_mask=seen))


def padding_that_hides_every_key(m, x):
    seen = past(x) & (distances(x) < 2) & (m.ids % 2 == 1)
    return merged(F.scaled_dot_product_attention(*m.qkv(x), attn_mask=seen))


def linear_attention(m, x):
    q, k, v = m.qkv(x)
    weights = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
    return merged(weights @ v / (weights.sum(-1, keepdim=True) + 1e-6))


def strictly_earlier(m, x):
    q, _, v = m.qkv(x)
    return merged((q @ q.mT).tril(-1) @ v) / 10


def retention(m, x):
    q, k, v = m.qkv(x)
    decay = torch.tensor([0.5, 0.8, 0.9, 0.99])[:, None, None] ** distances(x).clamp(min=0)
    return merged((q @ k.mT * decay * past(x)) @ v)


def gated_decay(m, x):
    q, k, v = m.qkv(x)
    total = F.logsigmoid(m.linear("forget", x, HEADS)).cumsum(1).mT
    decay = (total[..., None] - total[..., None, :]).masked_fill(~past(x), -math.inf).exp()
    return merged((q @ k.mT * decay) @ v)


def with_sinks(m, x):
    q, k, v = m.qkv(x)
    scores = (q @ k.mT).masked_fill(~past(x), -math.inf)
    joined = torch.cat([scores, m.weight("sinks", HEADS, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return merged((joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v)


def with_a_zero_score_first(m, x):
    q, k, v = m.qkv(x)
    scores = (q @ k.mT).masked_fill(~past(x), -math.inf)
    joined = torch.cat([torch.zeros_like(scores[..., :1]), scores], -1)
    return merged(joined.softmax(-1)[..., 1:] @ v)


def bag_of_words(_, x):
    return softened(x, torch.zeros(x.shape[1], x.shape[1])) @ x


def token_mixing(m, x):
    length = x.shape[1]
    return F.linear(x.mT, m.weight("mix", 64, 64).tril()[:length, :length]).mT


@pytest.mark.parametrize(
    "layer",
    [
        capped,
        learned_bias_by_distance,
        bias_by_key_position,
        blocks,
        padding_mask,
        padding_in_a_layer,
        a_window_or_another_document,
        padding_that_hides_every_key,
        linear_attention,
        strictly_earlier,
        retention,
        gated_decay,
        with_sinks,
        with_a_zero_score_first,
        bag_of_words,
        token_mixing,
    ],
)
def test_other_weightings_get_a_scoring(layer):
    assert {op.scoring is not None for op in Checked(layer).ops(ops.Attention)} == {True}


@pytest.mark.parametrize(("decay", "halves"), [(0.99, True), (0.7, False)])
def test_keys_that_outgrow_float16_are_cached_whole(decay, halves):
    def layer(m, x):
        (q, k, v), fading = m.qkv(x), decay ** torch.arange(x.shape[1])[:, None]
        return merged(F.scaled_dot_product_attention(q * fading, k / fading, v, is_causal=True))

    (channel,) = dataclasses.replace(Checked(layer).plan, half_cache=True).layout.channels
    assert channel.halves == halves


def angles(x, pairs):
    return torch.arange(x.shape[-2])[:, None] * 50.0 ** -torch.linspace(0, 1, pairs)


def rotate_half(x):
    turn, (low, high) = angles(x, 3).repeat(1, 2), x.chunk(2, -1)
    return x * turn.cos() + torch.cat([-high, low], -1) * turn.sin()


def backwards(x):
    turn, (low, high) = angles(x, 3), x.chunk(2, -1)
    return torch.cat(
        [low * turn.cos() + high * turn.sin(), high * turn.cos() - low * turn.sin()], -1
    )


def complex_numbers(x):
    turn = torch.polar(torch.ones(()), angles(x, 3))
    return torch.view_as_real(
        torch.view_as_complex(x.contiguous().unflatten(-1, (3, 2))) * turn
    ).flatten(-2)


def partly_and_by_assignment(x):
    turn, result = angles(x, 2), x.clone()
    even, odd = x[..., 0:4:2], x[..., 1:4:2]
    result[..., 0:4:2] = even * turn.cos() - odd * turn.sin()
    result[..., 1:4:2] = odd * turn.cos() + even * turn.sin()
    return result


@pytest.mark.parametrize(
    "turn", [rotate_half, backwards, complex_numbers, partly_and_by_assignment]
)
def test_a_spelling_of_rope(turn):
    def layer(m, x):
        q, k, v = m.qkv(x)
        return merged(F.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True))

    kinds = Checked(layer).kinds
    assert (kinds["Rope"], kinds["Map"]) == (2, 1)


def test_a_mistaken_rope_is_kept_as_written():
    def turn(x):
        mismatched, (low, high) = angles(x, 3).repeat_interleave(2, 1), x.chunk(2, -1)
        return x * mismatched.cos() + torch.cat([-high, low], -1) * mismatched.sin()

    def layer(m, x):
        q, k, v = m.qkv(x)
        return merged(F.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True))

    assert not Checked(layer).kinds["Rope"]
