"""Tiny random models of each architecture, against transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

import dunnock
from dunnock.families.activations import ACTIVATIONS
from support.models import (
    edit_json,
    edit_tensors,
    mean_kl,
    random_ids,
    reference,
    reference_greedy,
    reference_logits,
    save_random,
)

IDS = random_ids(150)
ORIGINAL = {"original_max_position_embeddings": 32}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


CONFIGS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "heads of 6": ("llama", {"head_dim": 6, "intermediate_size": 1376, "num_key_value_heads": 6}),
    "one key head": ("llama", {"head_dim": 80, "num_key_value_heads": 1}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=4.0)),
    "llama3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "yarn": ("llama", rope("yarn", factor=5.0, **ORIGINAL)),
    "tuned yarn": (
        "qwen2",
        rope(
            "yarn",
            factor=5.0,
            beta_fast=4.0,
            beta_slow=0.5,
            truncate=False,
            mscale=0.7,
            mscale_all_dim=1.3,
            **ORIGINAL,
        ),
    ),
    "mistral": ("mistral", {"sliding_window": 37}),
    "mistral unwindowed": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("qwen2", {"sliding_window": 9}),
    "qwen2 windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 20, "tie_word_embeddings": True}),
    "qwen3 biased": ("qwen3", {"attention_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2 variants": (
        "gpt2",
        {
            "n_inner": 50,
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
            "layer_norm_epsilon": 0.1,
        },
    ),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "n_head": 13}),
    "float16": ("llama", {"dtype": "float16"}),
    "bfloat16": ("qwen2", {"dtype": "bfloat16"}),
    "gpt2 bfloat16": ("gpt2", {"dtype": "bfloat16"}),
    "float64": ("llama", {"dtype": "float64"}),
    "sharded": ("llama", {"save": {"max_shard_size": "100KB"}}),
}


def assert_matches(folder, expected, **options):
    logits = dunnock.load(folder, "bytes", **options).logits(IDS)
    np.testing.assert_allclose(logits, reference_logits(expected, IDS), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_greedy_text(tmp_path, name):
    model_type, config = CONFIGS[name]
    expected = save_random(tmp_path, model_type, **config)
    assert_matches(tmp_path, expected)
    assert_matches(tmp_path, expected, backend="numpy")
    model = dunnock.load(tmp_path, "bytes")
    greedy = model.generate(IDS[:30], temperature=0, max_tokens=20).tokens
    assert greedy == reference_greedy(expected, IDS[:30], 20)
    assert model.info.parameters == expected.num_parameters()
    assert (model.info.family, model.info.context, model.info.assumptions) == (model_type, 160, [])


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "gelu_tanh"])
def test_each_activation(tiny_copy, activation):
    edit_json(tiny_copy / "config.json", hidden_act=activation)
    assert_matches(tiny_copy, reference(tiny_copy))


@pytest.mark.parametrize("length", [1, 3, 5, 33])
def test_each_instruction_set_at_short_lengths(isa, tiny_folder, tiny_reference, length):
    expected = reference_logits(tiny_reference, IDS[:length])
    model = dunnock.load(tiny_folder, "bytes")
    assert isa in repr(model)
    np.testing.assert_allclose(model.logits(IDS[:length]), expected, rtol=0, atol=2e-4)
    assert mean_kl(expected, dunnock.load(tiny_folder, "bytes", bits=8).logits(IDS[:length])) < 0.02


@pytest.mark.parametrize("name", ["tied", "heads of 6", "qwen3", "gpt2", "float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_8_bits_stay_close(tmp_path, name, backend):
    model_type, config = CONFIGS[name]
    expected = reference_logits(save_random(tmp_path, model_type, **config), IDS)
    logits = dunnock.load(tmp_path, "bytes", bits=8, backend=backend).logits(IDS)
    assert 1e-5 < mean_kl(expected, logits) < 0.02


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_two_way_prefix(tiny_folder, tiny_reference, backend):
    rows, keys = np.ogrid[:90, :90]
    seen = (keys <= rows) | (keys < 70)
    mask = torch.tensor(np.where(seen, 0, -np.inf), dtype=torch.float32)[None, None]
    model = dunnock.load(tiny_folder, "bytes", backend=backend)
    model._speaker.scheduler.chunk_tokens = 16
    causal = model.logits(IDS[:90])
    expected = reference_logits(tiny_reference, IDS[:90], attention_mask=mask)
    np.testing.assert_allclose(model.logits(IDS[:90], prefix=70), expected, rtol=0, atol=2e-4)
    # Its keys were computed with later tokens in view, so they must not be reused.
    assert model.score(IDS[80:90], IDS[:80]).logprobs == pytest.approx(
        torch.tensor(causal).log_softmax(-1)[range(79, 89), IDS[80:90]].tolist(), abs=1e-5
    )


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_configs_from_older_transformers(tmp_path, key):
    expected = save_random(
        tmp_path,
        "qwen2",
        use_sliding_window=True,
        sliding_window=9,
        max_window_layers=1,
        **rope("linear", factor=4.0),
    )
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_theta": 500, "rope_scaling": {key: "linear", "factor": 4}}
    # As a Windows editor saves it.
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert_matches(tmp_path, expected)


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module.", "_orig_mod.module.", "module._orig_mod."]
)
def test_wrapper_prefixes(tiny_copy, tiny_reference, prefix):
    path = tiny_copy / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({prefix + name: each for name, each in tensors.items()}, path)
    assert_matches(tiny_copy, tiny_reference)


def test_tensors_of_mixed_types(tiny_copy):
    import safetensors.torch

    tensors = safetensors.torch.load_file(tiny_copy / "model.safetensors")
    for name, tensor in tensors.items():
        dtype = torch.bfloat16 if "embed" in name or "k_proj" in name else tensor.dtype
        tensors[name] = tensor.to(torch.float16 if "up_proj" in name else dtype).clone()
    safetensors.torch.save_file(tensors, tiny_copy / "model.safetensors")
    assert_matches(tiny_copy, reference(tiny_copy))


def test_a_tied_head_that_is_saved_twice_is_held_once(tmp_path):
    expected = save_random(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    assert_matches(tmp_path, expected)
    assert dunnock.load(tmp_path, "bytes").info.parameters == expected.num_parameters()


@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_activations_past_float16s_range_stay_finite(tmp_path, bits, dtype):
    expected = save_random(tmp_path, hidden_act="relu2")
    peaks = []
    with torch.no_grad():
        for layer in expected.model.layers:
            layer.mlp.gate_proj.weight *= 100
            layer.mlp.gate_proj.register_forward_hook(lambda *call: peaks.append(call[2].max()))
    expected.to(getattr(torch, dtype)).save_pretrained(tmp_path)
    wanted = reference_logits(expected.float(), IDS)
    assert min(peaks) > 300
    assert mean_kl(wanted, dunnock.load(tmp_path, "bytes", bits=bits).logits(IDS)) < 0.02


def test_any_of_a_folders_files_names_the_model(tmp_path):
    folder = tmp_path / "mes modèles"
    expected = save_random(folder, save={"max_shard_size": "100KB"})
    for pattern in ("config.json", "*.index.json", "model-00002-*"):
        assert_matches(next(folder.glob(pattern)), expected)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9}),
        ("llama", {"layer_types": ["full_attention"] * 2}),
        ("gpt2", {"max_position_embeddings": 160}),
    ],
)
def test_fields_that_other_tools_add(tmp_path, model_type, changes):
    save_random(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **changes)
    assert_matches(tmp_path, reference(tmp_path))


def test_samplers_of_a_generation_config_are_applied_or_named(tiny_copy, tiny_reference):
    keys = {"typical_p": 0.9, "epsilon_cutoff": 0.001, "eta_cutoff": 0.002}
    edit_json(tiny_copy / "generation_config.json", **keys, top_h=0.4, bad_words_ids=[])
    info = dunnock.load(tiny_copy, "bytes").info
    assert info.defaults == keys
    assert info.assumptions == ["These keys of generation_config.json are not applied: top_h."]
    keys = {"no_repeat_ngram_size": 1, "do_sample": False, "max_new_tokens": 40}
    edit_json(tiny_copy / "generation_config.json", **keys)
    expected = tiny_reference.generate(torch.tensor([IDS[:9]]), **keys)[0, 9:].tolist()
    assert dunnock.load(tiny_copy, "bytes").generate(IDS[:9]).tokens == expected


def test_settings_override_the_config(tiny_folder, tiny_copy):
    edit_json(tiny_copy / "config.json", hidden_act="gelu", **rope("default"))
    settings = {"hidden_act": "gelu", "rope_theta": 500, "context": 155}
    assert_matches(tiny_folder, reference(tiny_copy), settings=settings)
    info = dunnock.load(tiny_folder, "bytes", settings=settings).info
    assert info.context == 155
    assert info.settings.items() >= settings.items()


def test_generation_config_gives_the_models_defaults(tiny_copy, tiny):
    path = tiny_copy / "generation_config.json"
    path.write_text(json.dumps({"top_p": 0.5, "max_new_tokens": 9, "eos_token_id": [7, 300]}))
    model = dunnock.load(tiny_copy, "bytes")
    assert model.info.defaults == {"top_p": 0.5, "max_tokens": 9, "stop_tokens": (7,)}
    # With no word on do_sample, it samples.
    assert (
        model.generate("a", seed=1).tokens
        == tiny.generate("a", seed=1, top_p=0.5, max_tokens=9).tokens
    )
    assert len(model.generate("a", seed=1, max_tokens=3).tokens) == 3

    path.write_text(json.dumps({"do_sample": False, "max_new_tokens": 9, "num_beams": 4}))
    model = dunnock.load(tiny_copy, "bytes")
    assert model.generate("a").tokens == tiny.generate("a", temperature=0, max_tokens=9).tokens
    assert "num_beams" in model.info.assumptions[0]
    # The greedy default gives way to an option that only sampling can honour.
    assert (
        model.generate("a", top_k=9, seed=1).tokens
        == tiny.generate("a", top_k=9, seed=1, max_tokens=9).tokens
    )


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_tied_model_that_kept_only_its_head(tmp_path, model_type):
    expected = save_random(tmp_path, model_type, tie_word_embeddings=True)
    name = "transformer.wte.weight" if model_type == "gpt2" else "model.embed_tokens.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(name)}))
    assert_matches(tmp_path, expected)


def test_overrides_of_rope_and_of_the_end_token_take_effect(tmp_path):
    plain = save_random(tmp_path, **rope("default"))
    edit_json(tmp_path / "config.json", **rope("linear", factor=4.0))
    assert_matches(tmp_path, plain, settings={"rope_scaling": None})
    edit_json(tmp_path / "config.json", rope_scaling={"type": "linear", "factor": 4})
    assert_matches(tmp_path, plain, settings=rope("default"))
    assert dunnock.load(tmp_path, "bytes", settings={"eos_token_id": 5}).info.defaults[
        "stop_tokens"
    ] == (5,)
