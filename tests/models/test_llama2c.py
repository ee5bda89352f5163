import shutil

import numpy as np
import pytest

import dunnock
from dunnock.checkpoints import open_checkpoint
from support.models import llama2c_bytes, mean_kl, random_ids, reference_logits, save_random
from support.needs import shared

SHAPE = {"hidden_size": 48, "num_attention_heads": 4, "vocab_size": 512, "rms_norm_eps": 1e-5}


@pytest.mark.parametrize("version", [0, 1, 2])
@pytest.mark.parametrize("tied", [True, False])
def test_agrees_with_the_same_model_in_transformers(tmp_path, version, tied):
    expected = save_random(tmp_path / "hf", tie_word_embeddings=tied, **SHAPE)
    # Groups of 32 cross the rows of 48 and of 172.
    (tmp_path / "model.bin").write_bytes(llama2c_bytes(expected, version=version, group=32))
    if version == 2:
        for name, parameter in expected.named_parameters():
            if parameter.ndim == 2 and name[-13:-7] not in ("q_proj", "k_proj"):
                parameter.data = rounded_in_groups(parameter.data)
            elif parameter.ndim == 2:
                pairs = parameter.data.reshape(-1, 2, 6, 48).transpose(1, 2)
                parameter.data = rounded_in_groups(pairs).transpose(1, 2).reshape(-1, 48)
    ids = random_ids(64, 512)
    logits = dunnock.load(tmp_path, "bytes").logits(ids)
    np.testing.assert_allclose(logits, reference_logits(expected, ids)[:, :256], rtol=0, atol=2e-4)


def rounded_in_groups(weights):
    groups = weights.reshape(-1, 32)
    scales = groups.abs().amax(dim=1, keepdim=True) / 127
    return ((groups / scales).round() * scales).reshape(weights.shape)


def test_any_rows_of_a_grouped_matrix_can_be_read(tmp_path):
    content = llama2c_bytes(save_random(tmp_path / "hf", **SHAPE), version=2, group=32)
    (tmp_path / "model.bin").write_bytes(content)
    tensor = open_checkpoint(tmp_path).tensors["layers.1.feed_forward.w2.weight"]
    for start, stop in [(0, 1), (1, 2), (3, 48), (47, 48)]:
        np.testing.assert_array_equal(tensor[start:stop], tensor.read()[start:stop])


@pytest.mark.parametrize("version", [0, 1, 2])
@pytest.mark.parametrize("change", [-1000, -1, 4])
def test_a_file_of_the_wrong_size_names_both_sizes(tmp_path, version, change):
    content = llama2c_bytes(save_random(tmp_path / "hf", **SHAPE), version=version)
    (tmp_path / "model.bin").write_bytes((content + bytes(4))[: len(content) + change])
    with pytest.raises(dunnock.DunnockError, match=f"{len(content) + change:,}.*{len(content):,}"):
        dunnock.load(tmp_path / "model.bin", "bytes")


def test_stories260k():
    model = dunnock.load(shared("data/stories260K/stories260K.bin"))
    logits = model.logits([1])[0]
    assert np.argsort(-logits)[:3].tolist() == [403, 385, 410]
    np.testing.assert_allclose(logits[[403, 385, 410]], [17.0235, 15.4062, 13.1083], atol=1e-4)
    story = model.generate("", temperature=0, max_tokens=12)
    assert story.prompt_tokens == [1]
    assert story.tokens == [403, 407, 261, 378, 432, 383, 286, 261, 376, 298, 315, 421]
    assert story.text == "Once upon a time, there was a little girl"
    assert model.generate("Once upon a time,", temperature=0, max_tokens=2).text == " there was"
    assert model.generate("", temperature=0, max_tokens=500).finish_reason == "stop"


def test_stories260k_at_8_bits():
    path = shared("data/stories260K/stories260K.bin")
    exact = dunnock.load(path)
    ids = [1, *exact.generate("", seed=0, ignore_eos=True).tokens]
    assert mean_kl(exact.logits(ids), dunnock.load(path, bits=8).logits(ids)) < 0.004


def test_upstreams_three_exports_of_one_model_agree():
    tokenizer, ids = shared("data/stories260K/tok512.bin"), random_ids(200, 512)
    paths = [shared(f"data/llama2c-pair/{name}.bin") for name in ("model", "model-v1", "model-v2")]
    v0, v1, v2 = (dunnock.load(path, tokenizer).logits(ids) for path in paths)
    np.testing.assert_array_equal(v0, v1)
    assert (v0.argmax(axis=1) == v2.argmax(axis=1)).mean() > 0.8
    exact, rounded = open_checkpoint(paths[0]).tensors, open_checkpoint(paths[2]).tensors
    assert exact.keys() == rounded.keys()
    for name, tensor in exact.items():
        half_a_step = np.abs(tensor.read()).max() / 254
        assert np.abs(rounded[name].read() - tensor.read()).max() <= half_a_step


def test_rows_beyond_the_tokenizer_are_masked(tmp_path, caplog):
    expected = save_random(tmp_path / "hf", **SHAPE | {"vocab_size": 520})
    expected.lm_head.weight.data[512:] *= 100
    (tmp_path / "model.bin").write_bytes(llama2c_bytes(expected))
    shutil.copy(shared("data/stories260K/tok512.bin"), tmp_path / "tokenizer.bin")
    model = dunnock.load(tmp_path)
    assert "520 tokens and the tokenizer 512" in caplog.text
    assert max(model.generate("Once", temperature=0, ignore_eos=True, max_tokens=50).tokens) < 512


def test_a_scale_that_overflows_gives_one_error_and_no_warning(tmp_path):
    content = llama2c_bytes(save_random(tmp_path / "hf"), version=2)
    (tmp_path / "model.bin").write_bytes(content[:-4] + np.float32(3e38).tobytes())
    with pytest.raises(dunnock.DunnockError, match="NaN or infinite"):
        dunnock.load(tmp_path / "model.bin", "bytes").generate([1], max_tokens=1)
