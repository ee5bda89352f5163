"""What has no plan is refused by its op and line, and what the logits ignore is no obstacle."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dunnock.capture import Refusal, capture
from support.capturing import CONTEXT, WIDTH, Checked, merged, past, user_model


def no_mask(m, x):
    return merged(F.scaled_dot_product_attention(*m.qkv(x)))  # here


def a_mask_of_ones_added(m, x):
    q, k, v = m.qkv(x)
    weights = (q @ k.mT + past(x)).softmax(-1)  # here
    return merged(weights @ v)


def masked_after_the_softmax(m, x):
    q, k, v = m.qkv(x)
    weights = (q @ k.mT).softmax(-1)  # here
    return merged(weights.tril() @ v)


def softmax_over_the_queries(m, x):
    q, k, v = m.qkv(x)
    weights = (q @ k.mT).masked_fill(~past(x), -torch.inf).softmax(-2)  # here
    return merged(weights @ v)


def centred_convolution(m, x):
    convolution = m.part("c", lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    y = convolution(x.mT)  # here
    return y.mT.relu()


def mean_over_time(_, x):
    centre = x.mean(1, keepdim=True)  # here
    return x - centre


def both_directions(m, x):
    rnn = m.part("rnn", lambda: nn.GRU(WIDTH, WIDTH // 2, bidirectional=True, batch_first=True))
    return rnn(x)[0]  # here


def an_unknown_op(_, x):
    return torch.special.bessel_j0(x)  # here


def a_branch_on_a_token(m, x):
    if (m.ids == 99).any():  # here
        return -x
    return x


def a_mode_chosen_by_a_token(m, x):
    mode = "plain"
    if 99 in m.ids:  # here
        mode = "opposite"
    return x if mode == "plain" else -x


def a_list_of_tokens(m, x):
    ids = m.ids[0].tolist()  # here
    return x * torch.tensor([float(each > 99) for each in ids])[:, None]


def whole_numbers_past_float32(m, x):
    hashed = m.ids * 1_000_003  # here
    return x + m.embed(hashed // 7 % 37)


def the_place_of_a_token(m, x):
    first = int((m.ids[0] != 0).nonzero()[0])  # here
    return x * (torch.arange(x.shape[1]) >= first)[:, None]


def noise_in_eval_mode(m, x):
    return merged(F.scaled_dot_product_attention(*m.qkv(x), None, 0.1, True))  # here


def a_filter_as_long_as_the_text(m, x):
    length = x.shape[1]
    spectrum = torch.fft.rfft(x, 2 * length, 1)  # here
    kernel = torch.fft.rfft(m.weight("h", 64, WIDTH)[:length], 2 * length, 0)
    return torch.fft.irfft(spectrum * kernel, 2 * length, 1)[:, :length]


@pytest.mark.parametrize(
    ("layer", "leaks"),
    [
        (no_mask, True),
        (a_mask_of_ones_added, True),
        (masked_after_the_softmax, True),
        (softmax_over_the_queries, True),
        (centred_convolution, True),
        (mean_over_time, True),
        (both_directions, True),
        (an_unknown_op, False),
        (a_branch_on_a_token, False),
        (a_mode_chosen_by_a_token, False),
        (a_list_of_tokens, False),
        (whole_numbers_past_float32, False),
        (the_place_of_a_token, False),
        (noise_in_eval_mode, False),
        (a_filter_as_long_as_the_text, False),
    ],
)
def test_the_line_at_fault_is_named(layer, leaks):
    lines, first = inspect.getsourcelines(layer)
    (number,) = (n for n, line in enumerate(lines) if "# here" in line)
    with pytest.raises(Refusal) as refusal:
        capture(user_model(layer), CONTEXT)
    assert refusal.value.where == f"test_refusals.py:{first + number}: {lines[number].strip()}"
    assert refusal.value.leak == leaks


def test_losses_statistics_and_assertions_do_no_harm():
    def layer(m, x):
        assert m.ids.max() < 1000
        if not m.ids.min() >= 0:
            raise ValueError(f"{m.ids.min()} is negative")
        if 1000 in m.ids:
            message = "That is padding."
            if m.training:
                message += f" It is in {m.ids}."
            print(message)
        if x.isnan().any():
            x = torch.zeros_like(x)
        m.loss = torch.special.bessel_j0(x).mean(1).sum()
        m.statistic = x.std().item()
        return x.tanh()

    assert Checked(layer).kinds["Map"] == 1
