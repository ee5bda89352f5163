"""Checkpoints of kinds that other engines have run wrongly, most often in silence."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dunnock
from dunnock.loading import calibration
from support import originals
from support.models import mean_kl, random_ids, reference_logits, save_chain, save_random
from support.originals import NANOGPT, Original, save_base3, save_nanogpt

IDS = random_ids(33)


@pytest.fixture
def short_calibration(monkeypatch):
    monkeypatch.setattr(calibration, "_TOKENS", 2048)
    monkeypatch.setattr(calibration, "_HELD_OUT_TOKENS", 256)


def test_nanogpts_activation_is_assumed_aloud_and_can_be_overridden(tmp_path, monkeypatch, caplog):
    original = Original(originals.nanogpt, **NANOGPT)
    path = save_nanogpt(tmp_path / "ckpt.pt", original)
    exact, gelu = original.logits(IDS), functional.gelu
    monkeypatch.setattr(functional, "gelu", lambda x: gelu(x, approximate="tanh"))
    approximate = original.logits(IDS)
    assert np.abs(exact - approximate).max() > 2e-4

    np.testing.assert_allclose(dunnock.load(path, "bytes").logits(IDS), exact, rtol=0, atol=5e-5)
    assert "--set activation=gelu_tanh" in caplog.text
    caplog.clear()
    older = dunnock.load(path, "bytes", settings={"activation": "gelu_tanh"})
    np.testing.assert_allclose(older.logits(IDS), approximate, rtol=0, atol=5e-5)
    assert "activation" not in caplog.text
    with pytest.raises(dunnock.DunnockError, match=r"activation.*mish"):
        dunnock.load(path, "bytes", settings={"activation": "mish"})


@pytest.mark.usefixtures("short_calibration")
def test_activations_past_float16s_range_survive_4_bits(tmp_path):
    expected, peaks = save_random(tmp_path, hidden_act="relu2"), []
    with torch.no_grad():
        for layer in expected.model.layers:
            layer.mlp.gate_proj.weight *= 100
            layer.mlp.gate_proj.register_forward_hook(lambda *call: peaks.append(call[2].max()))
    expected.save_pretrained(tmp_path)
    wanted = reference_logits(expected, IDS)
    assert min(peaks) > 300
    logits = dunnock.load(tmp_path, "bytes", bits=4, threads=1).logits(IDS)
    assert np.isfinite(logits).all()
    assert mean_kl(wanted, logits) < mean_kl(wanted, np.zeros_like(wanted)) / 4


@pytest.mark.usefixtures("short_calibration")
def test_what_another_cpu_cached_changes_nothing(tiny_folder, monkeypatch):
    """Home folders are often shared by the machines of a cluster."""

    def logits():
        return dunnock.load(tiny_folder, "bytes", bits=4, threads=1).logits(IDS)

    monkeypatch.delenv("DUNNOCK_ISA", raising=False)
    logits()
    monkeypatch.setenv("DUNNOCK_ISA", "generic")
    after_the_other = logits()
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "0")
    np.testing.assert_array_equal(after_the_other, logits())


@pytest.mark.parametrize("method", [{"beams": 4}, {"grammar": "root ::= [^a]+"}, {"heal": True}])
def test_no_search_or_constraint_picks_a_row_of_padding(tmp_path, gpt2_folder, method):
    comma = 11
    model = dunnock.load(save_chain(tmp_path, {None: {50300: 90, comma: 0}}, 50304), gpt2_folder)
    found = model.candidates("Well,", max_tokens=3, **method)
    assert found[0].tokens == [comma] * 3
    assert max(token for each in found for token in each.tokens) < 50257


def test_tokens_that_the_model_lacks_are_never_generated(tmp_path):
    """Rows of zeros in their place would score 0, above every real token here."""
    model = dunnock.load(save_chain(tmp_path, {}, vocabulary=100), "bytes")
    for method in ({"temperature": 0}, {"top_k": 0, "seed": 0}, {"beams": 4}, {"regex": "[a-z]+"}):
        tokens = model.generate("a", max_tokens=30, **method).tokens
        assert (len(tokens), max(tokens) < 100) == (30, True)


@pytest.mark.parametrize(("change", "cause"), [("lacking", "lacks"), ("surplus", "does not use")])
def test_a_ternary_layer_with_no_match_is_an_error(tmp_path, change, cause):
    original = Original(originals.bitnet, variant="A", exported=True)
    name = [name for name in original.state if ".mlp." in name][-1]
    if change == "lacking":
        del original.state[name]
    else:
        original.state[name.replace(".mlp.", ".other.")] = original.state[name]
    with pytest.raises(dunnock.DunnockError, match=rf"{cause}.*{name.split('.')[-2]}"):
        dunnock.load(save_base3(original, tmp_path / "tiny.bin"), "bytes")
