"""Perplexity, bits per byte and KL, against transformers and brute force."""

import functools
import math
import os
import tracemalloc

import numpy as np
import pytest
import torch

import dunnock
from dunnock.tools.evaluation.corpus import open_corpus
from dunnock.tools.evaluation.texts import Manner, perplexity
from support import evaluating, models, originals, own_model, recurrent
from support.evaluating import logits_one_by_one, nats, prose
from support.needs import shared

BYTES = "--tokenizer", "bytes"


def transformers_nats(model, ids, window, stride):
    """By its own loss, with the labels that an earlier window has scored masked."""
    total, done = 0.0, 1
    while done < len(ids):
        end = min(max(done + stride, window + 1), len(ids))
        inputs = torch.tensor([ids[max(end - window - 1, 0) : end]])
        labels = inputs.clone()
        labels[0, : done - end] = -100
        with torch.no_grad():
            total += model(inputs, labels=labels).loss.item() * (end - done)
        done = end
    return total


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_against_transformers(results, tmp_path, text_file, kind):
    reference, tokenizer = evaluating.save_with_tokenizer(tmp_path, kind)
    ids = [0, *tokenizer.encode(text_file.read_text(), add_special_tokens=False)]
    total, size = transformers_nats(reference, ids, 48, 24), text_file.stat().st_size
    assert results(tmp_path, text_file) == [
        {
            "file": str(tmp_path / "model.safetensors"),
            "step": None,
            "bits": 0,
            "perplexity": pytest.approx(math.exp(total / (len(ids) - 1)), rel=1e-5),
            "bits_per_byte": pytest.approx(total / math.log(2) / size, rel=1e-6),
            "loss": pytest.approx(total / (len(ids) - 1), rel=1e-6),
            "tokens": len(ids) - 1,
            "bytes": size,
            "window": 48,
            "stride": 24,
        }
    ]


def test_names_of_special_tokens(run_eval, results, tmp_path):
    reference, tokenizer = evaluating.save_with_tokenizer(tmp_path, "gpt2")
    (path := tmp_path / "stories.txt").write_text(text := "the ferry</s>gulls follow</s>it")
    assert "'</s>', the name of a special token" in run_eval(tmp_path, path)[2]
    (plain,), (special,) = results(tmp_path, path), results(tmp_path, path, "--specials")
    ids = [0, *tokenizer.encode(text)]
    assert plain["tokens"] == len(tokenizer.encode(text, split_special_tokens=True))
    assert (plain["bytes"], special["bytes"]) == (len(text), len(text) - 8)
    total = transformers_nats(reference, ids, 48, 24)
    assert special["loss"] == pytest.approx(total / (len(ids) - 1))


@pytest.mark.parametrize(("window", "stride"), [(1, 1), (7, 7), (33, 1), (64, 20), (160, 160)])
def test_against_brute_force(tiny_folder, text_file, window, stride):
    model, ids = dunnock.load(tiny_folder, "bytes", threads=1), [1, *text_file.read_bytes()]
    found = perplexity(model, open_corpus(text_file), Manner(window, stride))
    total = nats(logits_one_by_one(model.logits, ids, window, stride), ids)
    assert found.loss * found.tokens == pytest.approx(total, rel=1e-6)
    assert model._speaker.scheduler.pool.in_use == 0


def test_a_short_text_is_scored_as_by_score(tiny, tmp_path):
    (tmp_path / "short.txt").write_text("Gulls")
    found = perplexity(tiny, open_corpus(tmp_path / "short.txt"), Manner())
    assert found.perplexity == pytest.approx(tiny.score("Gulls").perplexity)


def test_short_windows_share_steps_and_fit_a_small_cache(tiny, tiny_folder, text_file):
    corpus, manner, scheduler = open_corpus(text_file), Manner(8, 8), tiny._speaker.scheduler
    steps, run = [], scheduler._run
    scheduler._run = lambda *arguments: steps.append(len(arguments[2])) or run(*arguments)
    found = perplexity(tiny, corpus, manner)
    assert max(steps) == 32
    assert perplexity(dunnock.load(tiny_folder, "bytes", cache_mb=0.04), corpus, manner) == found


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_recurrent_model_with_no_start_token(tiny, text_file, hybrid):
    model = recurrent.running(tiny, recurrent.recurrent_plan(hybrid))
    text_file.write_bytes(("é" + prose(60)).encode())
    ids, corpus = list(text_file.read_bytes()), open_corpus(text_file)
    found = perplexity(model, corpus, Manner())
    assert found.window == (2048 if hybrid else 1 << 20)
    assert Manner(stride=64).sizes(model._speaker) == (2048, 64)
    assert found.tokens == found.bytes == len(ids) - 1
    assert found.loss * found.tokens == pytest.approx(nats(model.logits(ids[:-1]), ids))
    cut, total = (
        perplexity(model, corpus, Manner(6, 2)),
        nats(logits_one_by_one(model.logits, ids, 6, 2), ids),
    )
    assert cut.loss * cut.tokens == pytest.approx(total)


@pytest.mark.parametrize("backend", ["native", "module"])
def test_a_users_own_code(results, tmp_path, text_file, backend):
    module, ids = own_model.save_project(tmp_path), list(text_file.read_bytes())
    code = "--code", tmp_path / "model.py", "--backend", backend
    (found,) = results(tmp_path / "net.pt", text_file, *BYTES, *code)
    logits = logits_one_by_one(
        lambda run: module(torch.tensor([run]))[0].detach().numpy(), ids, 72, 36
    )
    assert found["loss"] == pytest.approx(nats(logits, ids) / (len(ids) - 1), rel=1e-5)


def test_a_two_way_model_is_not_shown_what_it_predicts(run_eval, results, tmp_path):
    model = dunnock.load(folder := shared("checkpoints/irex-prefix"))
    (path := tmp_path / "request.txt").write_text(text := "between 3 and 8 lowercase letters")
    ids = model.tokenizer.encode(text)
    assert "'{prompt}<sep>', is not applied" in run_eval(folder, path)[2]
    (found,) = results(folder, path)
    assert found["loss"] == pytest.approx(nats(model.logits(ids[:-1]), ids) / (len(ids) - 1))
    assert found["bytes"] == len(text) - len(model.tokenizer.decode(ids[:1]))


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr("dunnock.tools.evaluation.corpus._PART_CHARACTERS", 4096)
    folder = models.save_chain(tmp_path / "even", {}, bos_token_id=1, max_position_embeddings=64)
    model, peaks = dunnock.load(folder, "bytes", cache_mb=0.01), []
    for words in (2000, 20000):
        (tmp_path / "long.txt").write_text(prose(words))
        tracemalloc.start()
        found = perplexity(model, open_corpus(tmp_path / "long.txt"), Manner(64, 64))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert found.bits_per_byte == pytest.approx(8, rel=1e-5)
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(results, tiny_folder, text_file, line_end):
    clean = results(tiny_folder, text_file, *BYTES)
    text_file.write_text(text_file.read_text(), encoding="utf-8-sig", newline=line_end)
    assert results(tiny_folder, text_file, *BYTES) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"one\n" * 50000 + b"caf\xe9", "not UTF-8 text (line 50001)"),
        ("text".encode("utf-16"), "not UTF-8 text (line 1)"),
        (np.arange(1, 60, dtype="<u2").tobytes(), "if it holds token ids"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=["empty", "only a mark", "latin-1", "utf-16", "token ids", "pointer"],
)
def test_a_bad_text_is_refused_before_the_model_is_loaded(refusal, text_file, content, message):
    text_file.write_bytes(content)
    assert message in refusal("./no-such-model", text_file)


def test_what_is_no_file_is_refused(refusal, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in refusal("./model", tmp_path / "pipe")
    assert "is a folder" in refusal("./model", tmp_path)
    assert "There is no file" in refusal("./model", tmp_path / "absent.txt")


def test_characters_that_the_tokenizer_lacks(run_eval, refusal, results, tmp_path, text_file):
    entries = [*"\n abc", "<eos>", *map(chr, range(0x400, 0x400 + 250))]
    checkpoint = originals.save_nanogpt(tmp_path / "ckpt.pt")
    rows = dunnock.load(checkpoint, "bytes")._speaker.rows
    originals.save_meta(tmp_path / "meta.pkl", entries[:rows])
    text_file.write_text("abc\ncab\ncaé 1\né")
    assert "'é' (line 3), '1' (line 3). Remove" in refusal(checkpoint, text_file)
    text_file.write_text("abc<eos>cab")
    assert "'<' (line 1)" in refusal(checkpoint, text_file)
    assert results(checkpoint, text_file, "--specials")[0]["tokens"] == 7
    originals.save_meta(tmp_path / "meta.pkl", ["<unk>", *entries][:rows])
    text_file.write_text("abc é1")
    assert "reads 2 of 6 tokens as 'unknown'" in run_eval(checkpoint, text_file)[2]
    assert results(checkpoint, text_file)[0]["bytes"] == 7


def test_unsound_weights_are_an_error(refusal, tiny_copy, text_file):
    models.edit_tensors(tiny_copy, lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    assert "NaN" in refusal(tiny_copy, text_file, *BYTES)


@pytest.mark.parametrize(("bits", "reference"), [(8, 0), (0, 8)])
def test_kl_against_numpy(results, tiny_folder, text_file, bits, reference):
    ids = [1, *text_file.read_bytes()]
    rows = functools.partial(logits_one_by_one, ids=ids, window=40, stride=20)
    p, q = (rows(dunnock.load(tiny_folder, "bytes", bits=n).logits) for n in (reference, bits))
    widths = "--bits", bits, "--kl-from", reference
    (found,) = results(tiny_folder, text_file, *BYTES, "--window", 40, *widths)
    assert found["mean_kl"] == pytest.approx(models.mean_kl(p, q), rel=1e-9)
    assert found["mean_kl"] != pytest.approx(models.mean_kl(q, p), rel=1e-6)
    assert found["top1_agreement"] == (p.argmax(1) == q.argmax(1)).mean() < 1
    assert found["perplexity"] == pytest.approx(math.exp(nats(q, ids) / len(q)), rel=1e-5)
    assert found["reference_perplexity"] == pytest.approx(math.exp(nats(p, ids) / len(p)), rel=1e-5)
    assert (found["bits"], found["reference_bits"], found["tokens"]) == (bits, reference, len(p))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--window", 161], "the context is 160"),
        (["--window", 0], "--window must be"),
        (["--window", 8, "--stride", 9], "tokens would be skipped"),
        (["--kl-from", 0], "with itself"),
        (["--bits", 8, "--kl-from", 8], "with itself"),
        (["-t", 0], "-t is for prompts and answers"),
        (["--seed", 0], "--seed is for prompts and answers"),
        (["--ignore-eos"], "--ignore-eos is for prompts and answers"),
        (["--no-examples"], "--no-examples is for prompts and answers"),
        (["--misses"], "--misses is for prompts and answers"),
        (["--plot", "curve.png"], "--plot draws several checkpoints"),
    ],
)
def test_flags_that_do_not_fit(refusal, tiny_folder, text_file, flags, message):
    assert message in refusal(tiny_folder, text_file, *BYTES, *flags)


def test_naming_the_model_and_the_file(results, refusal, tiny_folder, text_file, monkeypatch):
    expected = results(tiny_folder, *BYTES, text_file)
    assert results("--ckpt", tiny_folder, text_file, *BYTES) == expected
    assert "Name what to measure on" in refusal(tiny_folder)
    monkeypatch.setenv("CHECKPOINT_DIR", str(tiny_folder))
    assert results(text_file, *BYTES) == expected
