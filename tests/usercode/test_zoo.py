"""Each model of the zoo is built, and gives the logits that its author's code gave."""

import json

import numpy as np
import pytest
import tokenizers
import torch

from dunnock import DunnockError
from dunnock.usercode.opening import open_model
from support import needs

CONTEXTS = {
    **dict.fromkeys(("sdpa-gpt", "mha-sinusoid", "encoder-seqfirst", "looped-parallel"), 64),
    **dict.fromkeys(("unet-value-residual", "bitlinear", "moe-top2", "tensor-scale"), 64),
    "per-head": 48,
    "complex-rope-gqa": 96,
    "einsum-alibi": 96,
    "window-softcap": 128,
    "shift-conv": 80,
    "forgot-mask": 32,
    "char-gru": None,
    "stream-mixer": None,
}


def from_zoo(name, settings=None):
    folder = needs.shared(f"zoo/{name}")
    load = json.loads((folder / "expected.json").read_text())["load"]
    return open_model(
        folder / load["path"],
        code=str(folder / load["code"]),
        settings=load["set"] if settings is None else settings,
        vocabulary=tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size,
    )


def assert_matches(name, model):
    expected = np.load(needs.shared(f"zoo/{name}/expected.npz"))
    ids = torch.from_numpy(expected["ids"]).long()[None]
    with torch.inference_mode():
        rows = [model.logits(ids[:, : each + 1])[-1] for each in expected["positions"]]
    tolerance = 0.05 if name in ("bitlinear", "tensor-scale") else 1e-4  # these round
    np.testing.assert_allclose(torch.stack(rows), expected["logits"], atol=tolerance)


@pytest.mark.parametrize("name", CONTEXTS)
def test_it_is_built(name):
    model = from_zoo(name)
    assert_matches(name, model)
    assert model.context == CONTEXTS[name]
    assert model.all_positions == (name != "looped-parallel")
    assert (model.stepper is not None) == (name in ("char-gru", "stream-mixer"))


def test_sizes_come_from_the_shapes():
    assert_matches("char-gru", from_zoo("char-gru", {}))
    assert_matches("bitlinear", from_zoo("bitlinear", {"n_head": 2}))
    assert_matches("encoder-seqfirst", from_zoo("encoder-seqfirst", {"nhead": 4}))


def test_a_head_count_is_asked_for_or_said_aloud():
    with pytest.raises(DunnockError, match=r"needs nhead, which .* Add --set nhead=N,"):
        from_zoo("encoder-seqfirst", {})
    assert any("Assumed n_head=4" in each for each in from_zoo("bitlinear", {}).assumptions)
