"""Look-backs become shifts, and loops over positions scans. Both are checked past the context."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dunnock.plan import ops
from support.capturing import HEADS, WIDTH, Checked


def shift_by_padding(m, x):
    return m.linear("out", F.pad(x, (0, 0, 1, -1)) * m.weight("mix", WIDTH))


def shift_by_rolling(m, x):
    before = x.roll(1, 1)
    before[:, 0] = m.weight("start", WIDTH)
    return (before * x).tanh()


def shift_half_the_channels(m, x):
    half = torch.cat([F.pad(x, (0, 0, 1, -1))[..., :12], x[..., 12:]], -1)
    return m.linear("out", half.tanh())


def first_row_apart(m, x):
    return torch.cat([x[:, :1], m.linear("pair", torch.cat([x[:, 1:], x[:, :-1]], -1))], 1)


def blank_tokens_before(m, _):
    ids = F.pad(m.ids, (3, 0), value=7).unfold(1, 4, 1)
    return m.linear("out", m.embed(ids).flatten(2))


def depthwise(m, x):
    convolution = m.part("c", lambda: nn.Conv1d(WIDTH, WIDTH, 4, padding=3, groups=WIDTH))
    return F.silu(convolution(x.mT))[..., : x.shape[1]].mT


def dilated_and_gated(m, x):
    convolution = m.part("c", lambda: nn.Conv1d(WIDTH, 2 * WIDTH, 3, dilation=4))
    norm = m.part("n", lambda: nn.BatchNorm1d(2 * WIDTH))
    return F.glu(norm(convolution(F.pad(x.mT, (8, 0)))), 1).mT


def grouped_with_the_edge_repeated(m, x):
    convolution = m.part("c", lambda: nn.Conv1d(WIDTH, WIDTH, 3, groups=2))
    return convolution(F.pad(x.mT, (2, 0), mode="replicate")).mT


def pooled(_, x):
    padded = F.pad(x.mT, (4, 0))
    return F.avg_pool1d(padded, 5, 1).mT


def two_dimensional(m, x):
    convolution = m.part("c", lambda: nn.Conv2d(1, WIDTH, (3, WIDTH), padding=(2, 0)))
    return convolution(x[:, None])[:, :, :-2, 0].mT


@pytest.mark.parametrize(
    "layer",
    [
        shift_by_padding,
        shift_by_rolling,
        shift_half_the_channels,
        first_row_apart,
        blank_tokens_before,
        depthwise,
        dilated_and_gated,
        grouped_with_the_edge_repeated,
        two_dimensional,
        pooled,
    ],
)
def test_a_look_back_is_a_shift(layer):
    checked = Checked(layer)
    assert checked.kinds["Shift"]
    assert checked.captured.context is None
    assert len(checked.plan.layout.channels) == 1


def test_a_look_back_longer_than_the_first_short_run_is_found():
    checked = Checked(lambda _, x: F.pad(x, (0, 0, 31, 0))[:, : x.shape[1]])
    assert [op.distance for op in checked.ops(ops.Shift)] == [31]


@pytest.mark.parametrize(
    "mixed",
    [
        lambda a, b, c: (a * 2_654_435_761 + b) * 1_000_003 + c,
        lambda a, b, c: (36_313_007 * a) ^ (27_191_011 * b) ^ c,
        lambda a, _, c: torch.bitwise_xor(a.int() * 1_000_003, c.int() * 999_983).long(),
    ],
)
def test_a_hash_of_the_latest_tokens_is_exact(mixed):
    def layer(m, _):
        latest = (F.pad(m.ids, (back, -back)) for back in range(3))
        return m.weight("hashed", 1021, WIDTH)[mixed(*latest) % 1021]

    assert Checked(layer).kinds["Hash"]


def gru(m, x):
    return m.part("rnn", lambda: nn.GRU(WIDTH, WIDTH, 2, batch_first=True))(x)[0]


def lstm_with_projection(m, x):
    rnn = m.part("rnn", lambda: nn.LSTM(WIDTH, 32, proj_size=WIDTH, bias=False))
    return rnn(x.transpose(0, 1))[0].transpose(0, 1)


def elman_from_a_learned_state(m, x):
    rnn = m.part("rnn", lambda: nn.RNN(WIDTH, WIDTH, batch_first=True))
    return rnn(x, m.weight("start", 1, 1, WIDTH))[0]


def cells(m, x):
    lstm, gru = (
        m.part(kind.__name__, lambda kind=kind: kind(WIDTH, WIDTH))
        for kind in (nn.LSTMCell, nn.GRUCell)
    )
    first, second, outputs = None, None, []
    for row in x.unbind(1):
        first = lstm(row, first)
        second = gru(first[0], second)
        outputs.append(second)
    return torch.stack(outputs, 1)


def by_hand_into_a_buffer(m, x):
    state, outputs = m.weight("start", 1, WIDTH), torch.zeros_like(x)
    for t in range(x.shape[1]):
        state = m.linear("cell", torch.cat([x[:, t], state], -1)).tanh()
        outputs[:, t] = F.layer_norm(state, (WIDTH,))
    return outputs


def first_step_apart(m, x):
    outputs = []
    for t in range(x.shape[1]):
        if t == 0:
            outputs.append(x[:, 0].sin())
        else:
            outputs.append((x[:, t] + m.linear("cell", outputs[-1])).tanh())
    return torch.stack(outputs, 1)


def two_steps_back(_, x):
    outputs = [torch.zeros(1, WIDTH)] * 2
    for row in x.unbind(1):
        outputs.append((row + outputs[-1] - outputs[-2] / 2).tanh())
    return torch.stack(outputs[2:], 1)


def selective_state_space(m, x):
    x = depthwise(m, x)
    step, b, c = F.softplus(m.linear("step", x)), m.linear("in", x, 4), m.linear("out", x, 4)
    keep = torch.einsum("btd,dn->btdn", step, -m.weight("a", WIDTH, 4).exp()).exp()
    write = torch.einsum("btd,btn,btd->btdn", step, b, x)
    state, outputs = torch.zeros(1, WIDTH, 4), []
    for t in range(x.shape[1]):
        state = keep[:, t] * state + write[:, t]
        outputs.append(torch.einsum("bdn,bn->bd", state, c[:, t]))
    return torch.stack(outputs, 1)


def weighted_average_kept_stable(m, x):
    k, v = m.linear("k", x), m.linear("v", shift_by_padding(m, x))
    top, bottom, largest = (
        torch.zeros(1, WIDTH),
        torch.zeros(1, WIDTH),
        torch.full((1, WIDTH), -1e38),
    )
    outputs = []
    for t in range(x.shape[1]):
        faded = largest - m.weight("decay", WIDTH).exp()
        largest = torch.maximum(faded, k[:, t])
        old, new = (faded - largest).exp(), (k[:, t] - largest).exp()
        top, bottom = old * top + new * v[:, t], old * bottom + new
        outputs.append(top / bottom)
    return torch.stack(outputs, 1)


def delta_rule(m, x):
    q, k, v = m.qkv(x)
    k, state, outputs = F.normalize(k, dim=-1), torch.zeros(1, HEADS, 6, 6), []
    for t in range(x.shape[1]):
        key = k[:, :, t, :, None]
        state += (v[:, :, t, :, None] - state @ key) @ key.mT / 2
        outputs.append((state @ q[:, :, t, :, None]).flatten(1))
    return torch.stack(outputs, 1)


def delta_rule_in_chunks(m, x):
    size = vars(m).setdefault("chunk_size", 16)
    q, k, v = m.qkv(x)
    state, outputs = torch.zeros(1, HEADS, 6, 6), []
    for query, key, value in zip(*(each.split(size, 2) for each in (q, k, v)), strict=True):
        key = F.normalize(key, dim=-1) / 2
        overlaps = (key @ key.mT).tril(-1) + torch.eye(key.shape[2])
        news = torch.linalg.solve_triangular(overlaps, value - key @ state, upper=False)
        outputs.append(query @ state + (query @ key.mT).tril() @ news)
        state = state + key.mT @ news
    return torch.cat(outputs, 2).transpose(1, 2).flatten(2)


def running_outer_products(m, x):
    q, k, v = m.qkv(x)
    state = torch.einsum("bhtd,bhte->bhtde", k, v).cumsum(2)
    return torch.einsum("bhtd,bhtde->bthe", q, state).flatten(2) / 10


def in_log_space(m, x):
    gate = m.linear("gate", x)
    total = F.pad(F.logsigmoid(-gate).cumsum(1), (0, 0, 1, 0))
    values = torch.cat([torch.zeros(1, 1, WIDTH), F.logsigmoid(gate) + x], 1)
    return (total + (values - total).logcumsumexp(1)).exp()[:, 1:]


def complex_state(m, x):
    turn = torch.polar(m.weight("r", WIDTH).sigmoid(), m.weight("angle", WIDTH))
    state, outputs = torch.zeros(1, WIDTH, dtype=torch.cfloat), []
    for row in x.unbind(1):
        state = turn * state + row
        outputs.append(state.real)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize(
    "layer",
    [
        gru,
        lstm_with_projection,
        elman_from_a_learned_state,
        cells,
        by_hand_into_a_buffer,
        first_step_apart,
        two_steps_back,
        selective_state_space,
        weighted_average_kept_stable,
        delta_rule,
        delta_rule_in_chunks,
        running_outer_products,
        in_log_space,
        complex_state,
    ],
)
def test_a_recurrence_runs_for_ever_in_constant_memory(layer):
    checked = Checked(layer)
    assert checked.captured.context is None
    assert checked.plan.layout.states
    assert not checked.plan.layout.channels


def test_what_does_not_depend_on_the_state_stays_outside_the_scan():
    checked = Checked(selective_state_space)
    inside = [value.op for scan in checked.ops(ops.Scan) for value in scan.body.values]
    assert not any(isinstance(op, ops.Linear | ops.Reduce | ops.MatMul) for op in inside)


def test_a_number_that_changes_with_the_position_becomes_a_table():
    def running_mean(_, x):
        total, outputs = 0, []
        for t in range(x.shape[1]):
            total = total + x[:, t]
            outputs.append(total / (t + 1))
        return torch.stack(outputs, 1)

    assert Checked(running_mean).captured.context == 40
