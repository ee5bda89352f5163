"""The tests of the engine, beams, constraints and drafts, with torch as the default back end."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from decoding import test_drafts

import dunnock
from support.drafting import counts, save_blurred
from support.models import random_ids

BORROWED = [
    "constraints.test_generating",
    "decoding.test_beams",
    "decoding.test_drafts",
    "decoding.test_generation",
    "engine.test_scheduling",
]
LEFT_OUT = {
    # These compare bits, which only the native back end keeps.
    "test_a_stream_is_one_chunk_and_a_batch_changes_nothing",
    "test_logprobs_are_the_models_own",
    "test_many_threads_share_one_model",
    # These take thousands of steps to test Python that no back end changes.
    "test_ctrl_c_at_any_point_of_a_step_loses_no_page_and_no_other_request",
    "test_memory_grows_no_faster_than_the_text",
    "test_slide_restarts_from_half_a_window_and_says_so_once",
    # These choose their own back end.
    "test_a_batch_keeps_no_old_logits",
    "test_on_a_users_model_and_each_back_end",
    "test_python_exits_cleanly_while_a_daemon_thread_generates",
}
for module in map(importlib.import_module, BORROWED):
    for name, value in vars(module).items():
        if name.startswith("test_") or isinstance(value, type(pytest.fixture(lambda: None))):
            globals()[name] = value
for name in LEFT_OUT:
    del globals()[name]


@pytest.fixture(autouse=True)
def on_torch(monkeypatch, load):
    def outcome(completion):
        return completion.tokens, pytest.approx(completion.score, 1e-5), completion.finish_reason

    monkeypatch.setattr(dunnock, "load", load)
    monkeypatch.setattr(test_drafts, "outcome", outcome)


def test_these_do_run_on_torch(tiny):
    assert tiny.backend == "torch"


def test_threads_share_one_model_and_two_models_one_device(tiny, tiny_folder):
    def work(model, seed):
        return model.generate(random_ids(5 + 9 * seed), seed=seed, max_tokens=10).tokens

    native = dunnock.load(tiny_folder, "bytes", backend="native")
    models = [tiny, dunnock.load(tiny_folder, "bytes")] * 6
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(work, models, range(12), timeout=60))
    assert found == [work(native, seed) for seed in range(12)]


@pytest.mark.parametrize(
    "options",
    [{"beams": 5}, {"samples": 3, "seed": 1, "drugs": {"H": 0.5, "Q": 0.5, "A": 0.5}}],
)
def test_a_batch_gives_the_native_texts(tiny, tiny_folder, options):
    prompts = [random_ids(length, seed=length) for length in (1, 30, 45)]
    native = dunnock.load(tiny_folder, "bytes", backend="native")
    found, expected = (each.batch(prompts, max_tokens=12, **options) for each in (tiny, native))
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], 1e-4)


def test_a_draft_model_shares_the_device_and_gives_the_native_texts(tiny, tiny_folder, tmp_path):
    draft = str(save_blurred(tiny_folder, tmp_path, 0.05))
    prompts, options = [random_ids(n, seed=n) for n in (20, 29)], {"seed": 1, "max_tokens": 30}
    found = tiny.batch(prompts, draft=draft, draft_tokens=4, **options)
    expected = dunnock.load(tiny_folder, "bytes", backend="native").batch(prompts, **options)
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    drafted, accepted = counts(found)
    assert 0 < accepted < drafted
