"""Sixteen home-style models against the answers of their own code, and the Stream Mixer."""

import json
import re
import runpy
import shutil

import numpy as np
import pytest
import torch

import dunnock
from support.needs import shared

NATIVE = [
    *("sdpa-gpt", "per-head", "mha-sinusoid", "encoder-seqfirst", "complex-rope-gqa"),
    *("einsum-alibi", "window-softcap", "looped-parallel", "unet-value-residual", "shift-conv"),
    *("bitlinear", "moe-top2", "char-gru", "stream-mixer"),
]
LEAKING_LINES = {
    "forgot-mask": r"y = F.scaled_dot_product_attention\(q, k, v\)",
    "tensor-scale": r"gamma = x.detach\(\).abs\(\).max\(\)",
}
ROUNDING = ("bitlinear", "tensor-scale")


def load(name, **arguments):
    folder = shared(f"zoo/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    how = expected["load"]
    tokenizer = folder / how["tokenizer"] if "tokenizer" in how else None
    model = dunnock.load(
        folder / how["path"], tokenizer, code=folder / how["code"], settings=how["set"], **arguments
    )
    return model, expected


@pytest.mark.parametrize("name", [*NATIVE, *LEAKING_LINES])
def test_the_zoo(name, caplog):
    model, expected = load(name)
    assert model.backend == ("native" if expected["cacheable"] else "module"), caplog.text
    if name in LEAKING_LINES:
        assert re.search(rf"later tokens, at model.py:\d+: {LEAKING_LINES[name]}", caplog.text)
    text = model.generate(expected["prompt"], max_tokens=24, temperature=0, overflow="crop")
    assert text.prompt_tokens == expected["prompt_ids"]
    assert (text.tokens, text.text) == (expected["greedy_ids"], expected["greedy_text"])

    arrays = np.load(shared(f"zoo/{name}/expected.npz"))
    assert model.info.context == (2**24 if name in NATIVE[-2:] else len(arrays["ids"]))
    found = model.logits(arrays["ids"])[arrays["positions"]]
    errors = np.abs(found - arrays["logits"][:, : found.shape[1]]).max(axis=1)
    assert errors.max() < (0.05 if name in ROUNDING else 1e-4)


@pytest.fixture(scope="module")
def mixer_code():
    return runpy.run_path(shared("zoo/stream-mixer/model.py"))


@pytest.fixture(scope="module")
def mixer(mixer_code):
    saved = torch.load(shared("zoo/stream-mixer/model.pt"))
    state = {name.removeprefix("_orig_mod."): each for name, each in saved["model"].items()}
    module = mixer_code["GPT"].from_config(
        saved["config"] | {"vocab_size": len(state["wte.weight"])}
    )
    module.load_state_dict(state)
    return module.eval()


@pytest.fixture(scope="module", params=["native", "module"])
def mixer_model(request):
    return load("stream-mixer", backend=request.param, cache_mb=0.1)[0]


@torch.no_grad()
def stepped_logprobs(module, prompt, tokens):
    """As the script does: the prompt at once, and then a step for each token."""
    logits, states = module.forward_with_states(torch.tensor([prompt]))
    logprobs = []
    for token in tokens:
        logprobs.append(logits[0, -1].log_softmax(-1)[token].item())
        logits, states = module.step(torch.tensor([[token]]), states)
    return logprobs


def test_the_stream_mixer_gives_several_samples(mixer, mixer_model):
    samples = mixer_model.candidates("Why, ", samples=4, max_tokens=12, seed=0, logprobs=0)
    assert len({each.text for each in samples}) == 4
    for each in samples:
        expected = stepped_logprobs(mixer, each.prompt_tokens, each.tokens)
        np.testing.assert_allclose([n.logprob for n in each.logprobs], expected, atol=1e-4)


def test_the_stream_mixer_starts_and_stops_at_bos(mixer_model):
    others = list(range(2, mixer_model.tokenizer.size))
    text = mixer_model.generate("", ban_tokens=[1, *others])
    assert (text.prompt_tokens, text.tokens, text.finish_reason) == ([0], [], "stop")
    text = mixer_model.generate("", ban_tokens=[1, *others], ignore_eos=True, max_tokens=2)
    assert text.text == "<|bos|><|bos|>"


def test_the_stream_mixer_has_no_limit_and_keeps_only_its_state(mixer, mixer_model, caplog):
    prompt = np.random.default_rng(0).integers(1, 500, 1100).tolist()
    text = mixer_model.generate(prompt, max_tokens=8, logprobs=0, ignore_eos=True, overflow="stop")
    expected = stepped_logprobs(mixer, prompt[:1], prompt[1:] + text.tokens)[-8:]
    np.testing.assert_allclose([each.logprob for each in text.logprobs], expected, atol=1e-3)
    scheduler = mixer_model._speaker.scheduler
    assert (scheduler.pool.page_bytes, caplog.messages) == (0, [])
    # A million tokens are admitted to a cache of 0.1 MB.
    assert next(
        mixer_model.stream("Why", max_tokens=10**6, overflow="stop", ignore_eos=True)
    ).tokens


def test_the_stream_mixer_without_a_config(tmp_path, mixer_code):
    for name in ("model.py", "tokenizer.json"):
        shutil.copy(shared(f"zoo/stream-mixer/{name}"), tmp_path)
    rows = len(json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"])
    torch.manual_seed(0)
    module = mixer_code["GPT"](rows, n_embd=128, n_layer=4, n_streams=16, stream_dim=64).eval()
    torch.save({"model": module.state_dict()}, tmp_path / "model.pt")
    model = dunnock.load(tmp_path / "model.pt", code=tmp_path / "model.py", backend="native")
    with torch.no_grad():
        expected = module(torch.arange(30)[None])[0]
    np.testing.assert_allclose(model.logits(range(30)), expected, atol=1e-4)
