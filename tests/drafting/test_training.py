"""Training a draft head: that it learns, and that no interruption or mistake loses work."""

import dataclasses
import itertools
import json
import os
import re
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import safetensors
import torch

import dunnock
from dunnock import DunnockError, plan
from dunnock.cli import train_draft
from dunnock.decoding.drafting.speculation import Speculation
from dunnock.loading.runtime import checked_runtime
from dunnock.store import open_head
from dunnock.tools.draft_training import learning, measuring, run, scripts, tables, writing
from support import own_model
from support.commands import dunnock_command, started
from support.drafting import found_in, save_blurred, train_head


def reported(caplog):
    found = re.findall(r"acceptance: ([\d.]+)% greedy, ([\d.]+)% sampled", caplog.text)
    return np.array(found, float) / 100


def ledger_of(folder):
    with safetensors.safe_open(folder / "state.safetensors", "numpy") as file:
        return json.loads(file.metadata()["ledger"])


def interrupt(found, path, at, text=None):
    """A run of 200 ticks, which Ctrl-C ends at that one."""
    ticks = itertools.count()

    def clock():
        if (now := next(ticks)) == at:
            raise KeyboardInterrupt
        return now

    texts, runtime = scripts.Scripts(found.identity, text), checked_runtime("native", threads=1)
    with pytest.raises(KeyboardInterrupt), run.trained(found, runtime, texts, path, 200, clock):
        pass


def test_it_learns_and_its_score_holds_in_decoding(
    sure, sure_folder, tmp_path, caplog, monkeypatch
):
    # Text like that which is decoded below, and enough of it for a score within a point or two.
    monkeypatch.setattr(scripts, "_TEMPERATURES", (0.8,))
    monkeypatch.setattr(run, "_WRITING_SHARE", 0.8)
    caplog.set_level("INFO", "dunnock")
    acceptance = train_head(found_in(sure_folder), tmp_path / "head", 700)
    untrained, *_, trained = reported(caplog)
    np.testing.assert_allclose(trained, acceptance, atol=1e-3)
    assert (trained > untrained + 0.15).all()

    # No guess is fed, as a right one would spare the head the next token, which is often easy too.
    guesses = []

    def note(_, sample):
        text = sample.draft.continuation.tokens
        guesses.append((text, len(text), *sample.draft.guesses))

    monkeypatch.setattr(Speculation, "_worth_checking", note)
    options = {"seed": 0, "max_tokens": 158, "top_k": writing.LIKELIEST, "draft_tokens": 1}
    sure.batch([[token] for token in range(40)], draft=tmp_path / "head", **options)
    right = np.mean([text[position] == guess for text, position, guess in guesses])
    assert right == pytest.approx(acceptance.sampled, abs=0.05)
    assert os.listdir(tmp_path) == ["head"]


def test_a_transcript_holds_the_models_states_and_odds(tiny_folder, tiny_reference):
    found, text = found_in(tiny_folder), "The quick brown fox. " * 10
    speaker = run._writer(found, checked_runtime("native", threads=1))
    writer = writing.Writer(speaker, scripts.Scripts(found.identity, text), 0)
    transcripts = [each for _ in range(4) for each in writer.write()] + writer.so_far()
    assert list(text[:160].encode()) in [each.ids[:-1] for each in transcripts]
    for ids, features, likeliest, gaps in transcripts[::9]:
        with torch.no_grad():
            states = tiny_reference.model(torch.tensor([ids[:-1]])).last_hidden_state
            logits = tiny_reference.lm_head(states)[0, -len(gaps) :].numpy()
        np.testing.assert_allclose(features, states[0, -len(gaps) :], atol=1e-3)
        best = -np.sort(-logits)[:, : writing.LIKELIEST]
        np.testing.assert_allclose(gaps, best[:, :1] - best, atol=1e-3)
        np.testing.assert_allclose(np.take_along_axis(logits, likeliest, 1), best, atol=1e-3)


def test_a_long_text_is_tokenised_as_it_is_needed_and_its_end_is_kept_apart(tiny_folder):
    identity, lengths = found_in(tiny_folder).identity, []
    encode = identity.tokenizer.encode
    identity.tokenizer.encode = lambda text: lengths.append(len(text)) or encode(text)
    texts = scripts.Scripts(identity, "ab" * 750_000 + "z" * 100_000)
    last = len(texts.pieces)
    for number in [*range(50), *range(last - 50, last + 50)]:
        assert {*texts[number].prompt, *texts[number].turns[0].given} == set(b"ab")
    assert {*texts[scripts.UNSEEN].prompt} == set(b"z")
    assert sum(lengths) < 100_000


def test_a_model_whose_logits_come_from_two_layers_is_refused_at_once(tiny_folder, tmp_path):
    found, half = found_in(tiny_folder), plan.Floats((np.ones((128, 4), "f"),))
    x = plan.lookup(plan.Floats((np.ones((256, 4), "f"),)), plan.token())
    logits = plan.Value(plan.ops.Concat(), (plan.head(x, half), plan.head(x * x, half)), (256,))
    with pytest.raises(DunnockError, match="no one output layer"):
        train_head(
            dataclasses.replace(found, body=plan.Plan({"logits": logits})), tmp_path / "h", 6
        )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("acceptance", "gain", "verdict"),
    [
        (0.6, (1.5, 90, 50), "--draft ./head\n"),
        (0.6, (1.02, 90, 50), "too quick"),
        (0.6, (None, 0, 0), "too quick"),
        (0.1, (1.5, 4, 0), "more --minutes"),
    ],
)
def test_only_a_real_gain_is_recommended(tmp_path, monkeypatch, acceptance, gain, verdict):
    monkeypatch.chdir(tmp_path)
    Path("head").touch()
    trained = run.Trained(learning.Acceptance(acceptance, acceptance), *[measuring.Gain(*gain)] * 2)
    assert verdict in train_draft._summary(trained, Path("head"))


def test_it_starts_from_the_models_own_tables(tiny_folder, tiny_reference):
    plan, tokens = found_in(tiny_folder).body, np.array([3, 200, 7])
    rows, embeddings = tiny_reference.lm_head.weight, tiny_reference.model.embed_tokens.weight
    np.testing.assert_array_equal(tables.embeddings(plan), embeddings.detach())
    np.testing.assert_array_equal(tables.output_rows(plan, tokens)[:, :-1], rows.detach()[tokens])


def test_a_tuned_model_is_set_to_ask_and_to_answer(smollm2_folder):
    model = dunnock.load(smollm2_folder)
    texts = scripts.Scripts(model._speaker.drafters.model.identity)
    chats = [texts[number] for number in range(40) if texts[number].turns[-1].given]
    assert 20 < len(chats) < 40
    asked = [*chats[0].prompt, *model.tokenizer.encode("Why?"), *chats[0].turns[-1].given]
    assert asked == model.chat([{"role": "user", "content": "Why?"}], max_tokens=0).prompt_tokens

    line_end = model.tokenizer.encode("\n")[0]
    one_liners = [each for each in chats if line_end in each.turns[1].stop_tokens]
    assert len(chats) / 2 < len(one_liners) < len(chats)
    measured = model.tokenizer.decode(measuring._prompt(model, one_liners[0], 8))
    assert re.search(r"user\n.{8,}<\|im_end\|>\n<\|im_start\|>assistant\n$", measured)


@pytest.mark.parametrize("at", [50, 130])  # in the writing, and in the training
def test_an_interrupted_run_carries_on(sure_folder, tmp_path, monkeypatch, caplog, at):
    found, head, work = found_in(sure_folder), tmp_path / "head", tmp_path / "head.work"
    train_head(found, head, 6)
    earlier = head.read_bytes()
    interrupt(found, head, at)
    assert head.read_bytes() == earlier
    ledger = ledger_of(work)
    assert at - 60 < ledger["writing_seconds"] + ledger["training_seconds"] <= at
    assert bool(ledger["steps"]) == (at > 100)
    with (work / "corpus").open("ab") as corpus:
        corpus.write(b"half a row")

    steps, step = [], learning.Learner.step
    monkeypatch.setattr(learning.Learner, "step", lambda s, p: (steps.append(s.steps), step(s, p)))
    caplog.set_level("INFO", "dunnock")
    train_head(found, head, 200)
    assert steps[0] == ledger["steps"]
    assert "Resuming" in caplog.text
    assert (reported(caplog)[0, 0] > 0.25) == (at > 100)  # the weights came back too
    assert os.listdir(tmp_path) == ["head"]
    assert head.read_bytes() != earlier


def test_the_work_of_another_run_is_left_alone(tiny_folder, tmp_path):
    found, head, work = found_in(tiny_folder), tmp_path / "head", tmp_path / "head.work"
    other = found_in(save_blurred(tiny_folder, tmp_path / "other", 0.1))
    interrupt(found, head, 50)
    before = {each: each.read_bytes() for each in work.iterdir() if each.name != "lock"}
    with pytest.raises(DunnockError, match=re.escape(found.identity.info.file)):
        train_head(other, head, 6)
    with pytest.raises(DunnockError, match="another --text"):
        train_head(found, head, 6, "some text " * 9)
    with filelock.FileLock(work / "lock"), pytest.raises(DunnockError, match="Another run"):
        train_head(found, head, 6)
    assert {each: each.read_bytes() for each in before} == before
    os.truncate(work / "corpus", 1000)
    with pytest.raises(DunnockError, match="cut short"):
        train_head(found, head, 6)
    os.truncate(work / "state.safetensors", 20)
    with pytest.raises(DunnockError, match="damaged"):
        train_head(found, head, 6)


def test_only_a_head_for_the_same_weights_is_replaced(tiny_copy, tmp_path):
    found = found_in(tiny_copy)
    train_head(found_in(save_blurred(tiny_copy, tmp_path / "other", 0.1)), tmp_path / "head", 6)
    for path, cause in [
        (tmp_path / "head", "other weights"),
        (tiny_copy / "model.safetensors", "is no draft head"),
        (tiny_copy, "is no draft head"),
        (tmp_path / "absent" / "head", "no folder"),
    ]:
        with pytest.raises(DunnockError, match=cause):
            train_head(found, path, 6)


def test_the_command_survives_a_kill_and_trains_for_a_captured_model(tmp_path):
    own_model.save_project(tmp_path)
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + b"To be, or not to be.\r\n" * 99)
    model = tmp_path / "net.pt", "--code", tmp_path / "model.py", "--tokenizer", "bytes"
    head, work = tmp_path / "head.draft", tmp_path / "head.draft.work"
    command = "train-draft", *model, "--text", tmp_path / "text.txt", "--threads", 1, "--minutes"
    with started(*command, 0.15, cwd=tmp_path) as process:
        while not (work / "state.safetensors").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.kill()
    assert not head.exists()

    (tmp_path / "text.txt").write_text("To be, or not to be.\n" * 99)  # which is the same text
    status, output, errors = dunnock_command(*command, 0.08, cwd=tmp_path)
    assert (status, "Resuming" in errors, "Held-out acceptance" in errors) == (0, True, True), (
        errors
    )
    assert len(re.findall(r"^(greedy|sampled) +[\d.]+% +([\d.]+x|-)", output, re.MULTILINE)) == 2
    assert (open_head(head).model, work.exists()) == ("net.pt", False)

    running = "run", *model, "-p", "To be", "--seed", 1, "-n", 60
    status, drafted, errors = dunnock_command(*running, "--draft", head, "--draft-tokens", 2)
    assert (status, drafted) == dunnock_command(*running)[:2]
    assert re.search(r"Draft: \d+ tokens, [1-9]\d* accepted", errors)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("--minutes", 0), "--minutes must be"), (("--text", "absent.txt"), "absent.txt is missing")],
)
def test_a_bad_flag(tiny_folder, tmp_path, arguments, cause):
    status, _, errors = dunnock_command("train-draft", tiny_folder, *arguments, cwd=tmp_path)
    assert (status, cause in errors, os.listdir(tmp_path)) == (2, True, [])
