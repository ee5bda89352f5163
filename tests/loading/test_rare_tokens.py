"""A capture that is wrong only around a few tokens of a large vocabulary must not run."""

import numpy as np
import pytest
import torch
from torch import nn

import dunnock
from dunnock.capture import capture
from dunnock.plan import Plan
from dunnock.store import Stored, open_stored, save
from dunnock.usercode.model import UserModel
from support.capturing import run_plan

ROWS, PAD = 4100, 1234


class Numbers:
    vocab_size = ROWS

    def encode(self, text):
        return [ord(each) for each in text]

    def decode(self, ids):
        return "".join(map(chr, ids))


class Net(nn.Module):
    block_size = 24

    def __init__(self, layer):
        super().__init__()
        self.layer, self.embed, self.head = layer, nn.Embedding(ROWS, 8), nn.Linear(8, ROWS)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.layer(self, ids, x))


def mixes_all_but_padding(_, ids, x):
    kept, result = ids != PAD, torch.zeros_like(x)
    result[kept] = x[kept].cumsum(0)
    return result


def scales_by_a_share(_, ids, x):
    share = ids.bool().float().mean().item()
    return x * share


def hashes_pairs(m, ids, _):
    before = nn.functional.pad(ids, (1, -1))
    return m.embed((before * ROWS + ids) % 1021)


def skips_padding(m, ids, x):
    kept, result = ids != PAD, torch.zeros_like(x)
    result[kept] = x[kept].tanh()
    return result


def causal_by_way_of_the_whole_text(_, __, x):
    later = x.flip(1).cumsum(1).flip(1) - x
    return x.sum(1, keepdim=True) - later


@pytest.mark.parametrize(
    ("layer", "backend"),
    [
        (mixes_all_but_padding, "module"),
        (scales_by_a_share, "module"),
        (hashes_pairs, "native"),
        (skips_padding, "native"),
        (causal_by_way_of_the_whole_text, "module"),
    ],
)
def test_it_is_right_on_those_tokens(layer, backend):
    torch.manual_seed(0)
    module = Net(layer).eval()
    model, ids = dunnock.load(module, Numbers()), [7, PAD, 0, 9, ROWS - 1, ROWS - 2, 5]
    assert model.backend == backend
    expected = module(torch.tensor([ids]))[0, -1].detach()
    np.testing.assert_allclose(model.logits(ids)[-1], expected, atol=1e-4)
    assert not any("later tokens" in note for note in model.info.assumptions)


def test_a_hash_with_large_multipliers_runs_natively_and_from_a_file(tmp_path):
    def layer(m, ids, _):
        before = nn.functional.pad(ids, (1, -1))
        return m.embed(((ids * 11_400_714_819_323) ^ (before * 2_654_435_761)) % 1021)

    torch.manual_seed(0)
    module, ids = Net(layer).eval(), [ROWS - 1, 0, 17, ROWS - 2]
    captured = capture(UserModel(module, "net", lambda x: module(x)[0], True, ROWS, 24), 24)
    save(tmp_path / "plan", Stored(Plan({"logits": captured.logits}), 24, {}))
    stored = open_stored(tmp_path / "plan").plan
    expected = module(torch.tensor([ids]))[0].detach()
    np.testing.assert_allclose(run_plan(stored, ids), expected, atol=1e-4)
    model = dunnock.load(module, Numbers(), backend="native")
    np.testing.assert_allclose(model.logits(ids), expected, atol=1e-4)


def test_a_head_that_is_padded_beyond_the_embedding():
    module = Net(skips_padding).eval()
    module.head = nn.Linear(8, ROWS + 60)
    model = dunnock.load(module, Numbers(), backend="native")
    expected = module(torch.tensor([[1, 2]]))[0, :, :ROWS].detach()
    np.testing.assert_allclose(model.logits([1, 2]), expected, atol=1e-4)
