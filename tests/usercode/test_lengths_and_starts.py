"""Modules that take only whole chunks, and steps whose state does not start from zeros."""

import pytest
import torch

from support.hobby import IDS, said

CHUNKED = """
from typing import NamedTuple

class Sums(NamedTuple):
    total: torch.Tensor

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 12), nn.Linear(12, vocab_size)
        self.chunk_size = 16

    def forward(self, ids, h=None):
        x = self.embed(ids)
        if h:
            assert ids.shape[1] == 1
            h[0].total.add_(x[:, 0])
            return self.head(h[0].total[:, None].tanh()) + {error}, h
        assert {allowed}
        sums = x.cumsum(1)
        return self.head(sums.tanh()){kept}, [Sums(sums[:, -1])]
"""
SUMS = "m.head(m.embed(ids).cumsum(1).tanh())[0]"
WHOLE_CHUNKS = "ids.shape[1] % 16 == 0"


def stepped(model):
    state, rows = model.stepper.initial(), []
    with torch.inference_mode():
        for position in range(IDS.shape[1]):
            row, state = model.stepper.step(IDS[:, [position]], state, position)
            rows.append(row)
    return torch.cat(rows)


@pytest.mark.parametrize("kept", ["", "[:, -1:]"], ids=["every position", "the last only"])
def test_whole_chunks_with_a_step(hobby, kept):
    hobby.make(CHUNKED.format(allowed=WHOLE_CHUNKS, error=0, kept=kept), "Net(30)", logits=SUMS)
    model = hobby.matching()
    assert (model.shortest, model.context, model.all_positions) == (1, None, True)
    torch.testing.assert_close(stepped(model), hobby.expected)


@pytest.mark.parametrize("allowed", [WHOLE_CHUNKS, f"1 < ids.shape[1] < 16 or {WHOLE_CHUNKS}"])
def test_whole_chunks_are_filled_when_the_step_is_wrong(hobby, allowed):
    hobby.make(CHUNKED.format(allowed=allowed, error=0.5, kept=""), "Net(30)", logits=SUMS)
    model = hobby.matching()
    assert model.stepper is None
    assert len(model.logits(IDS.repeat(1, 3))) == 27


PRODUCTS = """
class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 9), nn.Linear(9, vocab_size)

    def get_initial_state(self):
        return [None]

    def forward(self, ids, state):
        rows = []
        for x in (torch.eye(3) + 0.2 * self.embed(ids[0]).view(-1, 3, 3)):
            state[0] = x if state[0] is None else state[0] {times} x
            rows.append(state[0].flatten())
        return self.head(torch.stack(rows))[None], state
"""


@pytest.mark.parametrize("times", ["+", "@", "*"])
def test_a_state_that_starts_as_none(hobby, times):
    hobby.make(PRODUCTS.format(times=times), "Net(30)", logits="m(ids, [None])[0][0]")
    model = hobby.matching()
    torch.testing.assert_close(stepped(model), hobby.expected)
    assert "differs" not in said(model)
