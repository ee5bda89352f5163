"""A draft head at work: the trained network, fed the right rows, for the right model."""

import dataclasses
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dunnock
from dunnock import DunnockError
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.decoding.drafting import matching
from dunnock.store import open_head
from dunnock.tools.draft_training import exporting
from dunnock.tools.draft_training.network import WINDOW, Batch, Network
from support import own_model
from support.commands import dunnock_command
from support.drafting import counts, found_in, guest_of, save_blurred, train_head
from support.models import edit_tensors, reference, save_random

WIDTH, IDS = 40, 90


@pytest.fixture(scope="module")
def head(sure_folder, tmp_path_factory):
    train_head(found_in(sure_folder), path := tmp_path_factory.mktemp("head") / "my head", 90)
    return str(path)


@pytest.fixture(scope="module")
def network_and_batch():
    torch.manual_seed(0)
    states = 3 * torch.randn(1, WINDOW + 1, WIDTH) + 5
    network = Network(
        states[0], torch.arange(0, IDS, 2), torch.randn(IDS, 24), torch.randn(45, WIDTH + 1) / 9
    )
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    token, hint, matched = (torch.randint(most, (1, WINDOW)) for most in (IDS, IDS, 4))
    text = torch.zeros(1, WINDOW + 1)
    return network, Batch(states, token, hint, matched, text, None, None)


def chain(backend, plan, batch, last, depth):
    """The outputs after the model's states up to row `last`, and then the head's own forecasts."""
    loaded = backend.compile(plan), backend.new_cache(plan.layout, 2)
    start, features = 0, batch.features[0, : last + 1].numpy()
    for end in range(last + 1, last + 1 + depth):
        told = [each[0, start:end, None] for each in (batch.hint, batch.matched)]
        span = batch.token[0, start:end].tolist(), start, [0, 1], 1, 0, 0
        outputs = backend.run_given(*loaded, [span], [np.hstack([features, *told], dtype="f")])
        start, features = end, np.asarray(outputs["features"])
    return {name: torch.from_numpy(np.array(each))[0] for name, each in outputs.items()}


@pytest.mark.parametrize("backend", [NativeBackend, NumpyBackend])
@pytest.mark.parametrize(("last", "depth"), [(0, 1), (40, 1), (0, 3), (30, 2), (58, 4)])
def test_the_plan_is_the_network_at_every_depth(network_and_batch, backend, last, depth):
    network, batch = network_and_batch
    with torch.no_grad():
        expected = [each[0, last + depth - 1] for each in network(batch, depth)[-1]]
    exact = exporting.as_plan(network)
    for plan, tolerance in [(exact, 2e-4), (exporting.narrowed(exact), 0.3)]:
        found = chain(backend(), plan, batch, last, depth)
        close = {"atol": tolerance, "rtol": 0}
        torch.testing.assert_close(network.standardised(found["features"]), expected[0], **close)
        torch.testing.assert_close(found["logits"].log_softmax(0), expected[1], **close)
        rest = found["rivals"][1] - found["logits"].logsumexp(0)
        torch.testing.assert_close(rest, expected[2][2] - expected[2][0], **close)


def test_each_row_of_a_ragged_step_gets_its_own_floats():
    plan, backend = dunnock.plan.Plan({"twice": dunnock.plan.given(3) * 2}), NativeBackend(2)
    loaded = backend.compile(plan), backend.new_cache(plan.layout, 0)
    floats = [np.random.default_rng(rows).random((rows, 3), "f") for rows in (4, 1, 3)]
    step = [([0] * len(each), 0, [], n, 0, 0) for each, n in zip(floats, (2, 0, 3), strict=True)]
    twice = np.asarray(backend.run_given(*loaded, step, floats)["twice"])
    np.testing.assert_array_equal(twice, 2 * np.vstack([floats[0][2:], floats[2]]))
    with pytest.raises(ValueError, match="as many floats"):
        backend.run_given(*loaded, step, floats[::-1])
    with pytest.raises(ValueError, match="as many floats"):
        backend.run(*loaded, step)


def test_a_hint_is_what_followed_the_longest_match():
    found = matching.hints("abcxbdab", 8)
    assert [chr(token) * length for token, length in found] == ["", "", "", "", "c", "", "b", "cc"]


def test_it_is_fed_the_state_that_each_token_came_from(sure, sure_folder, head):
    guest, fed = guest_of(sure, head), {}
    run = guest.run

    def recording(spans, given):
        ((tokens, start, *_),), (floats,) = spans, given
        fed.update(zip(itertools.count(start), zip(tokens, floats, strict=True)))
        return run(spans, given)

    guest.run = recording
    done = sure.generate(
        "Hello", seed=0, temperature=0.3, max_tokens=60, draft=head, draft_tokens=3
    )
    assert done.timing.drafted > done.timing.accepted > 5
    ids = done.prompt_tokens + done.tokens
    with torch.no_grad():
        states = reference(sure_folder).model(torch.tensor([ids])).last_hidden_state[0].numpy()
    hints = matching.hints("".join(map(chr, ids)), len(done.tokens))
    for row in range(50):  # the last few were never redone with the model's own states
        token, floats = fed[row]
        assert (token, tuple(floats[-2:])) == (done.tokens[row], hints[row])
        np.testing.assert_allclose(floats[:-2], states[row + 4], atol=1e-3)


@pytest.mark.parametrize("how", [{"bits": 8}, {"backend": "numpy"}, {"backend": "torch"}])
def test_it_serves_the_same_weights_however_they_run(sure_folder, head, how):
    model, options = dunnock.load(sure_folder, "bytes", **how), {"seed": 0, "max_tokens": 60}
    done = model.generate("Hello", draft=head, draft_tokens=2, **options)
    assert done.tokens == model.generate("Hello", **options).tokens
    assert done.timing.accepted > 3


def test_it_outlasts_its_own_cache_and_shares_steps_with_noise(sure_folder, head):
    model, options = dunnock.load(sure_folder, "bytes"), {"seed": 0, "max_tokens": 1100}
    noised = model.submit("Hi", drugs={"A": 0.1}, max_tokens=20)
    done = model.generate("Hello", draft=head, draft_tokens=32, **options)
    assert done.tokens == model.generate("Hello", **options).tokens
    assert len(noised.result().tokens) == 20
    small = dunnock.load(sure_folder, "bytes", cache_mb=0.03)
    drafted = small.batch(["a", "b", "c"], draft=head, draft_tokens=32, seed=0, max_tokens=30)
    plain = model.batch(["a", "b", "c"], seed=0, max_tokens=30)
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]
    assert counts(drafted)[0] > 0


@pytest.mark.parametrize("changed", ["layers.1.self_attn.v_proj", "layers.0.input_layernorm", ""])
def test_a_head_for_other_weights_is_refused(sure_folder, head, tmp_path, changed):
    def nudge(tensors):
        for name, tensor in tensors.items():
            tensor *= 1 + 1e-4 * (changed in name)

    edit_tensors(copy := shutil.copytree(sure_folder, tmp_path / "copy"), nudge)
    model = dunnock.load(copy, "bytes")
    with pytest.raises(DunnockError, match="train-draft") as error:
        model.generate("Hello", draft=head)
    theirs = open_head(Path(head))
    assert all(each in str(error.value) for each in (head, theirs.model, model.info.file))


def test_a_model_without_a_hidden_state_to_read_says_so(tmp_path, head):
    own_model.save_project(tmp_path, own_model.UNSUPPORTED)
    model = dunnock.load(tmp_path / "net.pt", "bytes", code=tmp_path / "model.py")
    with pytest.raises(DunnockError, match="module back end"):
        model.generate("Hello", draft=head)
    with pytest.raises(DunnockError, match="is a draft head, not a model"):
        dunnock.load(head)


@pytest.mark.parametrize("bits", [0, 8])
def test_a_pack_can_hold_it(sure, sure_folder, head, tmp_path, bits):
    packing = "pack", sure_folder, "--tokenizer", "bytes", "--bits", bits, "-o"
    assert dunnock_command(*packing, tmp_path / "first", "--draft", head)[0] == 0
    assert dunnock_command("pack", tmp_path / "first", "-o", tmp_path / "again")[0] == 0
    model, options = dunnock.load(tmp_path / "again"), {"seed": 0, "draft_tokens": 2}
    own, named = (model.generate("Hello", draft=each, **options) for each in ("head", head))
    assert dataclasses.replace(own, timing=None) == dataclasses.replace(named, timing=None)
    assert own.timing.accepted == named.timing.accepted > 10
    with pytest.raises(DunnockError, match="holds none"):
        sure.generate("Hello", draft="head")


def test_packing_refuses_the_wrong_head_and_spares_the_right_one(sure_folder, head, tmp_path):
    other, copy = save_blurred(sure_folder, tmp_path / "other", 0.1), shutil.copy(head, tmp_path)
    for arguments, cause in [
        ((other, "-o", tmp_path / "out", "--draft", head), "other weights"),
        ((other, "-o", tmp_path / "out", "--draft", other / "config.json"), "is no draft head"),
        ((sure_folder, "-o", copy, "--draft", copy), "left alone"),
    ]:
        status, _, errors = dunnock_command("pack", *arguments, "--tokenizer", "bytes")
        assert (status, cause in errors) == (2, True), errors
    assert not (tmp_path / "out").exists()


def test_weights_that_are_stored_transposed_keep_their_name_in_a_pack(tmp_path):
    save_random(tmp_path / "gpt2", "gpt2")
    train_head(found_in(tmp_path / "gpt2"), tmp_path / "head", 6)
    dunnock_command("pack", tmp_path / "gpt2", "--tokenizer", "bytes", "-o", tmp_path / "pack")
    done = dunnock.load(tmp_path / "pack").generate("Hi", draft=tmp_path / "head", draft_tokens=1)
    assert done.timing.drafted > 0
