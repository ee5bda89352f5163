"""Forced tokens go through the model in one step, and the text is as if they had not."""

import pytest

import dunnock
from dunnock.decoding import sampling
from support.models import random_ids, save_random

FORM = r'\{"a rather long key": "[a-z]{1,9}", "another": (true|false)\}'


def outcome(completion):
    return completion.tokens, completion.score, completion.logprobs, completion.finish_reason


def assert_changes_nothing(model, monkeypatch, prompts, **options):
    options |= {"regex": FORM, "seed": 5, "logprobs": 1}
    drafted = model.batch(prompts, **options)
    monkeypatch.setattr(sampling, "_LONGEST_DRAFT", 0)
    plain = model.batch(prompts, **options)
    assert [outcome(each) for each in drafted] == [outcome(each) for each in plain]
    assert not any(each.timing.drafted for each in plain)
    return [sum(getattr(x.timing, name) for x in drafted) for name in ("drafted", "accepted")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": 11},
        {"stop": "long"},
        {"samples": 3, "mirostat": 2, "repetition_penalty": 1.3},
        {"overflow": "stop"},
    ],
)
def test_where_only_one_token_can_come(tiny, monkeypatch, options):
    prompts = [random_ids(length, 128) for length in (1, 27, 31, 32, 150, 159)]
    drafted, accepted = assert_changes_nothing(tiny, monkeypatch, prompts, **options)
    assert drafted >= accepted > 20


def test_where_the_model_may_spell_the_forced_text_otherwise(tmp_path, gpt2_folder, monkeypatch):
    save_random(tmp_path, vocab_size=50257)
    model = dunnock.load(tmp_path, gpt2_folder)
    drafted, accepted = assert_changes_nothing(model, monkeypatch, ["One", "Two " * 29] * 4)
    assert drafted > accepted > 0


def test_a_wrong_draft_never_reaches_a_later_prompt(tmp_path, gpt2_folder):
    save_random(tmp_path, vocab_size=50257)
    used, fresh = (dunnock.load(tmp_path, gpt2_folder) for _ in range(2))
    first = used.generate("Two " * 20, regex=f"({FORM}){{3}}", seed=1, max_tokens=100)
    again = first.prompt_tokens + first.tokens
    assert len(again) > 64
    assert outcome(used.generate(again, seed=1, max_tokens=3)) == outcome(
        fresh.generate(again, seed=1, max_tokens=3)
    )
