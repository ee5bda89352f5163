"""Each fault in a model's files or in the arguments of `load` is one error that names it."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch

import dunnock
from dunnock.checkpoints import hub, open_checkpoint
from support.models import edit_json, edit_tensors, save_random
from support.originals import save_nanogpt

UP = "model.layers.1.mlp.up_proj.weight"


def refused(cause, source, tokenizer="bytes", **arguments):
    with pytest.raises(dunnock.DunnockError, match=cause):
        dunnock.load(source, tokenizer, **arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"hidden_size": None}, "--set hidden_size="),
        ({"hidden_size": "72"}, "hidden_size.*whole number"),
        ({"intermediate_size": 170}, r"\[172, 72\].*\[170, 72\]"),
        ({"num_key_value_heads": 4}, "6 heads cannot share 4"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 10**8}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use: model.layers.1"),
        ({"num_attention_heads": 2**27, "head_dim": 2**16}, "shape"),
        ({"head_dim": 2**27}, "heads are 134,217,728 wide"),
        ({"rope_theta": 5e-324}, "rope_theta"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-40}}, "factor"),
        ({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": "a"}}, "theta"),
        ({"attention_bias": True}, "lacks .*q_proj.bias"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope'.*yarn"),
        ({"rope_scaling": {"rope_type": "linear"}}, "no factor"),
        ({"rope_scaling": {"factor": 2}}, "has factor"),
        ({"rope_scaling": "linear"}, "not an object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "--set partial_rotary_factor=null"),
        ({"per_layer_config": {"1": {"hidden_act": "gelu"}}}, "per_layer_config"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"is_causal": False}, "not causal"),
        ({"output_multiplier": 0.5}, "output_multiplier"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"auto_map": {"AutoModelForCausalLM": "model.Mine"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_bad_configs(tiny_copy, changes, cause):
    edit_json(tiny_copy / "config.json", **changes)
    refused(cause, tiny_copy)


def test_fields_that_change_nothing_are_let_through(tiny_copy, tiny):
    neutral = {"rope_interleaved": False, "partial_rotary_factor": 1.0, "_name_or_path": "x"}
    edit_json(tiny_copy / "config.json", my_run="third", qk_scale=2, **neutral)
    model = dunnock.load(tiny_copy, "bytes", settings={"qk_scale": None})
    assert model.info.assumptions == ["These fields of config.json change nothing: my_run."]
    np.testing.assert_array_equal(model.logits([1, 2]), tiny.logits([1, 2]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks {UP}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda tensors: tensors.update(extra=np.ones(1)), "does not use: extra"),
        (lambda tensors: tensors.update({UP: tensors[UP].T.copy()}), r"shape \[72, 172\]"),
        (lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}), "is int8"),
        (lambda tensors: tensors.update({f"module.{UP}": tensors[UP]}), "wrapper"),
    ],
)
def test_bad_tensors(tiny_copy, change, cause):
    edit_tensors(tiny_copy, change)
    refused(cause, tiny_copy)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", lambda content: content[:-1], "cut short"),
        ("model.safetensors", lambda content: content[:100], "has 100 bytes.*cut short"),
        ("model.safetensors", lambda content: content[:5], "not a sound safetensors"),
        ("model.safetensors", lambda content: b"", "is empty"),
        ("model.safetensors", lambda content: content + b"x", "damaged"),
        ("model.safetensors", lambda content: content.replace(b"shape", b"shop!"), "not a sound"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "lfs pull"),
        ("model.safetensors", None, "holds no model"),
        ("config.json", None, "no config.json that gives"),
        ("config.json", lambda content: content[:-9], "config.json is not valid JSON.*line"),
        ("config.json", lambda content: b"[]", "JSON object"),
        ("generation_config.json", lambda content: b'{"top_p": 7}', "top_p.*generation_config"),
    ],
)
def test_damaged_files(tiny_copy, name, change, cause):
    path = tiny_copy / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    refused(cause, tiny_copy)


def test_bad_shards(tmp_path):
    save_random(tmp_path, save={"max_shard_size": "100KB"})
    first, second, *_ = sorted(tmp_path.glob("model-*"))
    shutil.copy(first, second)
    refused("repeats tensors", tmp_path)
    second.unlink()
    refused(f"{second.name} is missing", tmp_path)
    for name in ("../other.safetensors", "", "\0", "\ud800"):
        edit_json(tmp_path / "model.safetensors.index.json", weight_map={"x": name})
        refused("not a file beside it", tmp_path)


def test_a_file_that_changes_is_noticed_while_loading_and_harmless_after(tiny_copy):
    model, checkpoint = dunnock.load(tiny_copy, "bytes"), open_checkpoint(tiny_copy)
    before = model.logits([1, 2])
    (tiny_copy / "model.safetensors").write_bytes(b"a new save has begun")
    with pytest.raises(dunnock.DunnockError, match="changed while"):
        checkpoint.tensors[UP].read()
    np.testing.assert_array_equal(model.logits([1, 2]), before)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"GGUF\3\0\0\0", "GGUF"), (b"hello" * 99, "no known format")]
)
def test_other_formats(tmp_path, content, cause):
    (tmp_path / "model.bin").write_bytes(content)
    refused(cause, tmp_path / "model.bin")


@pytest.mark.parametrize(
    "source",
    [
        "out/model.bin",
        "model.pt",
        "out/model.dunnock",
        "./my-model",
        "mymodel",
        "here/absent",
        "a/b/c",
        "a\0b",
        "x" * 5000,
    ],
)
def test_a_mistyped_path_causes_no_download(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    monkeypatch.setattr(hub, "_download", lambda *_: pytest.fail("it went to the hub"))
    refused("no file or folder", source)


def test_a_hub_failure_is_explained(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    refused("someone/nothing is not a file.*no route", "someone/nothing")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"bits": 3}, "bits must be 8"),
        ({"threads": 0}, "threads must be"),
        ({"backend": "cuda"}, "backend must be"),
        ({"backend": "numpy", "threads": 2}, "not apply to the NumPy back end"),
        ({"cache_mb": -1}, "cache_mb must be"),
        ({"cache_mb": 0.001}, "one page"),
        ({"settings": {"contxt": 5}}, "Did you mean context"),
        ({"settings": {"context": 0}}, "context"),
        ({"settings": "context=5"}, "settings must map"),
        ({"tokenizer": "absent.json"}, "no tokenizer absent.json"),
        ({"tokenizer": 5}, "encode and decode"),
    ],
)
def test_bad_arguments(tiny_folder, arguments, cause):
    refused(cause, tiny_folder, **arguments)


def save_tokenizer(path, size):
    words = {f"w{number}": number for number in range(size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))
    return path


def test_a_tokenizer_is_picked_up_only_if_it_fits(tiny_copy, monkeypatch):
    monkeypatch.chdir(tiny_copy)
    refused(f"256 tokens, and no tokenizer was found.*{tiny_copy.parent}", tiny_copy, None)
    for size in (65, 257):
        save_tokenizer(tiny_copy / "tokenizer.json", size)
        refused(f"256 tokens.*tokenizer.json has {size}.*--tokenizer", tiny_copy, None)
    above = save_tokenizer(tiny_copy.parent / "tokenizer.json", 250)
    model = dunnock.load(tiny_copy)
    assert str(above) in model.info.assumptions[0]
    assert model.logits([255]).shape == (1, 250)
    (tiny_copy / "tokenizer.json").write_text(json.dumps({"model": {}}))
    refused("not a sound tokenizer", tiny_copy, None)


def test_a_named_tokenizer_may_be_smaller_or_larger(tiny_folder, tmp_path, caplog):
    smaller = dunnock.load(tiny_folder, save_tokenizer(tmp_path / "small.json", 65))
    assert "256 tokens and the tokenizer 65" in caplog.text
    assert max(smaller.generate("w1", max_tokens=99).tokens) < 65
    larger = dunnock.load(tiny_folder, save_tokenizer(tmp_path / "large.json", 300))
    assert larger.generate("w255", max_tokens=1).prompt_tokens == [255]
    assert (larger.logits([1])[0, 256:] == -np.inf).sum() == 44
    with pytest.raises(dunnock.DunnockError, match=r"'w256', token 256.*only 256"):
        larger.generate("w1 w256")


@pytest.mark.parametrize("dataset", ["a\0/*", "\ud800", "*/" * 2000])
def test_a_data_sets_name_may_be_anything(tmp_path, dataset):
    path = save_nanogpt(tmp_path / "ckpt.pt", config={"dataset": dataset})
    assert dunnock.load(path).tokenizer.size == 256


@pytest.mark.parametrize(
    "config",
    ["n_embd = [36]\nn_head = 3", "n_head = [3]", "n_head = " + "-" * 10**5 + "3"],
    ids=["widths", "heads", "deep"],
)
def test_a_config_py_that_gives_no_count_of_heads(tmp_path, config):
    (tmp_path / "config.py").write_text(config)
    refused("do not record n_head", save_nanogpt(tmp_path / "ckpt.pt", model_args={}))


def test_weights_beyond_float32_give_one_error_and_no_warning(tiny_copy):
    edit_tensors(tiny_copy, lambda own: own.update({UP: np.full(own[UP].shape, 1e300)}))
    with pytest.raises(dunnock.DunnockError, match="NaN or infinite"):
        dunnock.load(tiny_copy, "bytes").logits([1])


def test_a_misspelt_setting_is_named_beside_the_missing_one(tmp_path):
    path = save_nanogpt(tmp_path / "ckpt.pt", model_args={})
    with pytest.raises(dunnock.DunnockError, match=r"record n_head.*'n_haed' is no name for it"):
        dunnock.load(path, "bytes", settings={"n_haed": 3})


def test_one_familiar_name_makes_no_hugging_face_model(tmp_path):
    torch.save({"wte.weight": torch.ones(4, 4), "mixer.weight": torch.ones(4)}, tmp_path / "a.pt")
    refused(r"no family that Dunnock knows.*--code", tmp_path / "a.pt")


def test_a_folder_of_packs_names_them(tmp_path):
    (tmp_path / "mine.dunnock").touch()
    refused(r"Name a pack itself: .*mine\.dunnock", tmp_path)
