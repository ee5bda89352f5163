"""Whole models against the native back end."""

import numpy as np
import pytest
import torch
from loading.test_zoo import NATIVE, ROUNDING
from loading.test_zoo import load as load_zoo
from models.test_reference_checkpoints import NAMES, Case
from torch.nn.attention import SDPBackend, sdpa_kernel

import dunnock
from dunnock.loading import calibration
from dunnock.quantise import int4
from support.models import mean_kl, random_ids, reference_logits, save_random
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


def test_4_bits_are_calibrated_natively_and_rescored_alike(load, tmp_path, monkeypatch):
    """A calibration is kept for every back end, so it must not depend on the first to ask."""
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "0")
    monkeypatch.setattr(calibration, "_TOKENS", 512)
    monkeypatch.setattr(calibration, "_HELD_OUT_TOKENS", 128)
    monkeypatch.setattr(int4, "_FEWEST_HEAD_ROWS", 0)
    save_random(tmp_path, vocab_size=1200, num_hidden_layers=1)
    native = load(tmp_path, "bytes", bits=4, backend="native", threads=1)
    models = [load(tmp_path, "bytes", bits=4, dtype=each) for each in ("float32", "bfloat16")]
    assert [each.info.mean_kl for each in models] == [native.info.mean_kl] * 2
    assert models[0]._speaker.scheduler.rescores
    ids, oracle = random_ids(50), load(tmp_path, "bytes", bits=4, backend="numpy")
    assert mean_kl(native.logits(ids), models[0].logits(ids)) < 0.003
    monkeypatch.setattr(np, "rint", lambda x: x)  # the one difference: inputs are not rounded
    options = {"regex": "[a-f]{8}", "temperature": 0, "logprobs": 0}
    found, expected = (each.generate(ids, **options) for each in (models[0], oracle))
    assert found.tokens == expected.tokens
    logprobs = ([token.logprob for token in each.logprobs] for each in (found, expected))
    np.testing.assert_allclose(*logprobs, rtol=0, atol=1e-3)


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
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_cuda_takes_the_fused_attention(cuda, tmp_path, dtype, caplog):
    reference = save_random(tmp_path, hidden_size=384)  # heads of 64
    model, ids = dunnock.load(tmp_path, "bytes", device=cuda, dtype=dtype), random_ids(50)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        text = model.generate(ids, max_tokens=20, seed=0)
    expected = torch.tensor(reference_logits(reference, ids + text.tokens)).log_softmax(-1)
    assert text.score == pytest.approx(expected[range(49, 69), text.tokens].sum().item(), abs=0.1)
    assert not caplog.messages


@pytest.mark.gpu
def test_a_gpu_runs_plans_unasked_and_cuda_captures_them(gpu, tiny, tiny_folder, caplog):
    model = dunnock.load(tiny_folder, "bytes", device="auto")
    found, expected = (each.generate("a", seed=1, max_tokens=150) for each in (model, tiny))
    assert (model.backend, found.tokens, caplog.messages) == ("torch", expected.tokens, [])
    assert gpu in repr(model)
