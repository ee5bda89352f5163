"""A module run as it is gives what its own loop gives."""

import numpy as np
import pytest
import torch
from torch import nn

import dunnock
from dunnock.backends.module.comparing import distances
from support.models import random_ids
from support.own_model import LEAKS, greedy, last_rows, new_module, source_with

IDS = random_ids(70)
LAST_ONLY = {"flatten(2)))": "flatten(2)))[:, -1:]"}
AT_LEAST_TWO = {
    "        x = self.tokens": "        assert ids.shape[1] > 1\n        x = self.tokens"
}


def as_it_is(module, **arguments):
    return dunnock.load(module, "bytes", backend="module", **arguments)


def lengths_run(module):
    """Called before loading, which copies the module."""
    lengths = []
    module.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    return lengths


@pytest.mark.parametrize("changes", [{}, LEAKS, LAST_ONLY, LEAKS | LAST_ONLY])
def test_each_row_is_the_end_of_a_run_on_its_prefix(changes):
    module, _ = new_module(source_with(changes))
    model, expected = as_it_is(module), last_rows(module, IDS)
    assert model.backend == "module"
    np.testing.assert_allclose(model.logits(IDS), expected, atol=1e-5)
    logprobs = torch.tensor(expected).log_softmax(-1)[range(9, 69), IDS[10:]]
    np.testing.assert_allclose(model.score(IDS[10:], IDS[:10]).logprobs, logprobs, atol=1e-5)
    text = model.generate(IDS[:60], max_tokens=20, temperature=0, overflow="crop")
    assert text.tokens == greedy(module, IDS[:60], 20, context=72)


def test_samples_and_batches_do_not_disturb_each_other():
    module, _ = new_module(source_with(LEAKS))
    model = as_it_is(module)
    for sample in model.candidates(IDS[:30], samples=3, max_tokens=8, seed=1, logprobs=0):
        expected = torch.tensor(last_rows(module, IDS[:30] + sample.tokens)).log_softmax(-1)
        found = [each.logprob for each in sample.logprobs]
        np.testing.assert_allclose(found, expected[range(29, 37), sample.tokens], atol=1e-5)
    prompts = [IDS[:40], IDS[:35], IDS[5:8]]
    texts = model.batch(prompts, max_tokens=5, temperature=0)
    assert [each.tokens for each in texts] == [greedy(module, p, 5, 72) for p in prompts]


def test_it_runs_only_for_rows_that_are_wanted():
    module, _ = new_module()
    lengths = lengths_run(module)
    model = as_it_is(module)
    model._speaker.scheduler.chunk_tokens = 16
    model.logits(IDS[:2])
    lengths.clear()
    model.generate(IDS, max_tokens=2)
    model.logits(IDS[:50])
    assert lengths == [70, 71, 50]


def test_a_module_that_takes_no_single_token(caplog):
    causal, _ = new_module(source_with(AT_LEAST_TWO))
    np.testing.assert_allclose(
        as_it_is(causal).logits([5]), last_rows(new_module()[0], [5]), atol=1e-5
    )
    leaky = as_it_is(new_module(source_with(AT_LEAST_TWO | LEAKS))[0])
    assert len(leaky.generate([5], max_tokens=3).tokens) == 3
    assert len(leaky.generate([5, 6], max_tokens=3).tokens) == 3
    rows = leaky.logits([5, 6, 7])
    np.testing.assert_allclose(rows[0], leaky.logits([5, 5])[1], atol=1e-5)
    np.testing.assert_allclose(rows[:2], leaky.logits([5, 6]), atol=1e-5)
    assert caplog.text.count("no fewer than 2 tokens") == 1


class Packed(nn.Module):
    """Gives a row less for each padding token."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, 8), nn.Linear(8, 256)

    def forward(self, ids):
        return self.head(self.tokens(ids[:, : int((ids != 0).sum())]).cumsum(1))


def test_a_module_that_leaves_out_its_padding_token():
    module, ids = Packed(), [5, 6, 0, 7, 8]
    np.testing.assert_allclose(as_it_is(module).logits(ids), last_rows(module, ids), atol=1e-5)
    assert np.isinf(distances(np.zeros((4, 8), np.float32), np.zeros((5, 8), np.float32))).all()


class Leaky(nn.Module):
    """A leaky sum, whose step writes to the state that it is given."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.out = nn.Embedding(256, 16), nn.Linear(16, 256)

    def forward_with_states(self, ids):
        state, rows = torch.zeros(len(ids), 16), []
        for column in ids.T:
            state = 0.9 * state + self.tokens(column)
            rows.append(state)
        return self.out(torch.stack(rows, 1)), [state]

    def step(self, ids, states):
        states[0].mul_(0.9).add_(self.tokens(ids[:, 0]))
        return self.out(states[0])[:, None], states

    def forward(self, ids):
        return self.forward_with_states(ids)[0]


def test_a_step_is_used_and_each_sample_has_its_own_state():
    module = Leaky().eval()
    lengths = lengths_run(module)
    model = as_it_is(module)
    lengths.clear()
    samples = model.candidates(IDS[:5], samples=3, max_tokens=9, seed=1, logprobs=0)
    assert lengths == []
    assert model.info.context == 2**24
    for sample in samples:
        expected = torch.tensor(last_rows(module, IDS[:5] + sample.tokens)).log_softmax(-1)
        found = [each.logprob for each in sample.logprobs]
        np.testing.assert_allclose(found, expected[range(4, 13), sample.tokens], atol=1e-4)


class Windowed(Leaky):
    """Its step has forgotten that the sum restarts."""

    def forward(self, ids):
        return torch.cat([Leaky.forward(self, part) for part in ids.split(65, 1)], 1)


def test_a_step_that_goes_wrong_late_is_not_used(caplog):
    module = Windowed().eval()
    np.testing.assert_allclose(as_it_is(module).logits(IDS), last_rows(module, IDS), atol=1e-4)
    assert "only forward is used" in caplog.text


def test_threads_apply_only_while_it_runs(monkeypatch):
    monkeypatch.setattr("dunnock.backends.module.calls.usable_cpus", lambda: 8)
    module, _ = new_module()
    before = torch.get_num_threads()
    seen = set()
    module.register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
    model = as_it_is(module, threads=before + 1)
    seen.clear()
    model.generate("a", max_tokens=2)
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


def test_what_it_cannot_do_is_refused():
    module, _ = new_module()
    with pytest.raises(dunnock.DunnockError, match="takes no bits"):
        as_it_is(module, bits=8)
    with pytest.raises(dunnock.DunnockError, match="takes no code"):
        as_it_is(module, code="model.py")
    with pytest.raises(dunnock.DunnockError, match="Leave prefix at 0"):
        as_it_is(module).logits(IDS, prefix=5)
