"""Whole models against the native back end."""

import numpy as np
import pytest
import torch
from loading.test_zoo import NATIVE, ROUNDING
from loading.test_zoo import load as load_zoo
from models.test_reference_checkpoints import NAMES, Case

import dunnock
from support.models import mean_kl, random_ids
from support.steps import feeding, finish


def assert_agree(model, native, ids, tolerance):
    """As one prompt, and then three sequences at a time, padded to four, token by token."""
    assert (model.backend, native.backend) == ("torch", "native")
    expected = native.logits(ids)
    np.testing.assert_allclose(model.logits(ids), expected, rtol=0, atol=tolerance)
    length = min(len(ids) - 1, 36)
    results = [{} for _ in range(3)]
    jobs = [
        feeding(ids[: length - n], range(length - n - 5, length - n), 1, rows)
        for n, rows in enumerate(results)
    ]
    for job in jobs:  # a recurrent model may have no pages
        job.pages *= bool(model._speaker.scheduler.pool.page_bytes)
    finish(model._speaker.scheduler, jobs)
    for position, row in (each for rows in results for each in rows.items()):
        found = row[: expected.shape[1]]
        np.testing.assert_allclose(found, expected[position], rtol=0, atol=tolerance)


@pytest.mark.usefixtures("gpt2_folder")
@pytest.mark.parametrize("name", NAMES)
def test_each_shared_checkpoint(device, name):
    case, tolerance = Case(name), 0.1 if name.startswith("bitnet") else 1e-3
    model = case.load(backend="torch", device=device, threads=1)
    np.testing.assert_allclose(case.run(model), case.logits, rtol=0, atol=tolerance)
    assert_agree(model, case.load(threads=1), case.arrays["ids"].tolist(), tolerance)


@pytest.mark.parametrize("name", NATIVE)
def test_each_cacheable_model_of_the_zoo(device, name):
    model, expected = load_zoo(name, backend="torch", device=device, threads=1)
    native, _ = load_zoo(name, threads=1)
    ids = random_ids(min(model.info.context, 150), model.tokenizer.size)
    assert_agree(model, native, ids, 0.1 if name in ROUNDING else 1e-3)
    text = model.generate(expected["prompt"], max_tokens=24, temperature=0, overflow="crop")
    assert text.tokens == expected["greedy_ids"]


@pytest.mark.parametrize("name", ["nanochat-moe", "qa-p"])
@pytest.mark.usefixtures("gpt2_folder")
def test_8_bits_are_the_same_weights_and_it_says_that_they_save_nothing(device, name, caplog):
    case = Case(name)
    native, model = case.load(bits=8), case.load(bits=8, backend="torch", device=device, threads=1)
    assert "neither time nor memory" in caplog.text
    assert mean_kl(case.run(native), case.run(model)) < 0.002
    assert np.abs(case.run(model) - case.logits).max() > 1e-3


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 2e-3), (torch.float16, 5e-5)])
def test_a_narrow_dtype_stays_close_and_halves_the_cache(load, tiny, tiny_folder, dtype, limit):
    model, ids = load(tiny_folder, "bytes", dtype=dtype), random_ids(100)
    assert 1e-8 < mean_kl(tiny.logits(ids), model.logits(ids)) < limit
    assert 2 * model._speaker.scheduler.pool.page_bytes == tiny._speaker.scheduler.pool.page_bytes
    assert str(dtype).removeprefix("torch.") in repr(model)


def test_a_capture_is_verified_in_float32_whatever_the_dtype(device):
    model, _ = load_zoo("char-gru", backend="torch", device=device, dtype="bfloat16", threads=1)
    native, _ = load_zoo("char-gru")
    ids = random_ids(60, model.tokenizer.size)
    assert 1e-8 < mean_kl(native.logits(ids), model.logits(ids)) < 2e-3


def test_the_programs_own_modes_neither_apply_nor_change(load, device, tiny, tiny_folder):
    model, ids = load(tiny_folder, "bytes"), random_ids(40)
    switch = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        with torch.autocast(device, torch.float16):
            np.testing.assert_allclose(model.logits(ids), tiny.logits(ids), atol=1e-4)
        assert switch.fp32_precision == "tf32"
    finally:
        switch.fp32_precision = before
    assert torch.is_grad_enabled()


@pytest.mark.gpu
def test_a_gpu_runs_plans_unasked_and_cuda_captures_them(gpu, tiny, tiny_folder, caplog):
    model = dunnock.load(tiny_folder, "bytes", device="auto")
    found, expected = (each.generate("a", seed=1, max_tokens=150) for each in (model, tiny))
    assert (model.backend, found.tokens, caplog.messages) == ("torch", expected.tokens, [])
    assert gpu in repr(model)
