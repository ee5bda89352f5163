"""Other sizes and variants of each home-trained family, against plain PyTorch."""

import numpy as np
import pytest
import tokenizers
import torch

import dunnock
from support import originals
from support.models import mean_kl, random_ids
from support.originals import NANOGPT, Original, save_base3, save_nanochat, save_nanogpt

IDS = random_ids(64)


def assert_matches(path, original, ids=IDS, tolerance=2e-4, tokenizer="bytes", **settings):
    for backend in ("numpy", "native"):
        model = dunnock.load(path, tokenizer, settings=settings, backend=backend)
        np.testing.assert_allclose(
            model.logits(ids), original.logits(ids)[:, :256], rtol=0, atol=tolerance
        )
    # Token by token, in a batch, it gives the very same bits.
    alone = model.generate(ids[:5], seed=0, max_tokens=40, ignore_eos=True, logprobs=0)
    (first, *_) = model.batch(
        [ids[:5], ids[9:40], ids[:1]], seed=0, max_tokens=40, ignore_eos=True, logprobs=0
    )
    assert first.logprobs == alone.logprobs
    assert model.score(alone.tokens, ids[:5]).logprobs == [each.logprob for each in alone.logprobs]
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bias": False, "n_embd": 10, "n_head": 10, "n_layer": 3},
        {"n_exp": 5, "top_k": 3, "stride": 1},
        {"n_exp": 40, "top_k": 1, "stride": 2, "bias": False},
        {"n_exp": 2, "top_k": 2, "stride": 3, "n_embd": 150},
    ],
)
def test_nanogpt_and_nanomoe(tmp_path, isa, changes):
    original = Original(originals.nanogpt, **NANOGPT | changes)
    model = assert_matches(save_nanogpt(tmp_path / "ckpt.pt", original), original)
    assert model.info.family == ("nanoMoE" if "n_exp" in changes else "nanoGPT")
    narrow = dunnock.load(tmp_path, "bytes", bits=8, threads=3)
    assert mean_kl(original.logits(IDS), narrow.logits(IDS)) < 0.01
    np.testing.assert_array_equal(narrow.logits(IDS)[:1], narrow.logits(IDS[:1]))


def test_only_the_chosen_experts_are_computed(tmp_path):
    original = Original(originals.nanogpt, **NANOGPT | {"n_exp": 40, "top_k": 2, "n_layer": 1})
    name = "transformer.h.0.mlp"
    expected, stored = original.logits([7]), original.state[f"{name}.experts.c_fc"]
    needed = 0
    for expert in range(40):
        original.state[f"{name}.experts.c_fc"] = stored.clone().index_fill(
            0, torch.tensor(expert), torch.nan
        )
        try:
            logits = dunnock.load(save_nanogpt(tmp_path / "ckpt.pt", original), "bytes").logits([7])
            np.testing.assert_allclose(logits, expected, atol=2e-4)
        except dunnock.DunnockError:
            needed += 1
    assert needed == 2


NANOCHAT = {
    "n_embd": 48,
    "n_head": 4,
    "n_kv_head": 2,
    "n_layer": 3,
    "vocab_size": 300,
    "sequence_len": 420,
}
WINDOWS = {"window_pattern": "SL"}


@pytest.mark.parametrize(
    ("generation", "settings"),
    [
        ({"parts": ""}, {}),
        ({"parts": "lambdas"}, {}),
        ({"parts": "lambdas", "short": 210, **WINDOWS}, {}),
        ({"parts": "lambdas values", "short": 210, **WINDOWS}, {}),
        ({"parts": "lambdas values bigram", "short": 210, **WINDOWS}, {}),
        ({"parts": "lambdas values", "short": 210, "cap": 20, **WINDOWS}, {"softcap": 20}),
        (
            {
                "parts": "lambdas values",
                "short": 256,
                "base": 1e5,
                "sharpen": 1.15,
                "gate": (12, 3),
                **WINDOWS,
            },
            {},
        ),
        (
            {
                "parts": "lambdas values smear",
                "short": 128,
                "base": 1e5,
                "sharpen": 1.2,
                "gate": (12, 3),
                **WINDOWS,
            },
            {},
        ),
        ({"parts": "experts"}, {}),
    ],
)
def test_each_generation_of_nanochat(tmp_path, generation, settings):
    original = Original(originals.nanochat, **NANOCHAT | generation)
    ids = random_ids(300, 300)
    assert_matches(save_nanochat(tmp_path / "d3", original), original, ids, **settings)
    assert (
        mean_kl(
            original.logits(ids)[:, :256],
            dunnock.load(tmp_path, "bytes", bits=8, settings=settings).logits(ids),
        )
        < 0.01
    )


def test_nanochats_windows_are_assumed_aloud_without_a_meta_file(tmp_path):
    original = Original(
        originals.nanochat, **NANOCHAT, parts="lambdas", short=210, window_pattern="SSSL"
    )
    torch.save(original.state, tmp_path / "model.pt")
    model = assert_matches(
        tmp_path, original, random_ids(300), n_head=4, sequence_len=420, vocab_size=300
    )
    assert "window_pattern" in model.info.assumptions[0]


def test_nanochat_refuses_tensors_of_no_generation(tmp_path):
    original = Original(originals.nanochat, **NANOCHAT, parts="lambdas")
    original.state["skip_weights"] = torch.ones(3)
    with pytest.raises(dunnock.DunnockError, match="does not use: skip_weights"):
        dunnock.load(save_nanochat(tmp_path, original), "bytes")


@pytest.mark.parametrize("variant", "ABCDE")
def test_bitnet_exports(tmp_path, variant):
    original = Original(originals.bitnet, variant=variant, exported=True)
    path = save_base3(original, tmp_path / "tiny.bin")
    model = assert_matches(path, original, tolerance=0.1, variant=variant)
    # Until a rounding flips, the match is far closer than that tolerance could show.
    closest = min(np.abs(model.logits([n]) - original.logits([n])).max() for n in range(5))
    assert closest < 1e-4
    guessed = dunnock.load(f"{path}.meta", "bytes").info
    assert guessed.settings["variant"] == {"B": "E", "C": "D"}.get(variant, variant)
    assert ("--set variant" in guessed.assumptions[0]) == (variant != "A")


@pytest.mark.parametrize(
    ("variant", "final_norm"), [*((v, None) for v in "ABCDE"), ("A", "rms"), ("A", "layer")]
)
def test_bitnets_float_checkpoints(tmp_path, variant, final_norm):
    original = Original(
        originals.bitnet, variant=variant, exported=False, heads=5, final_norm=final_norm
    )
    buffers = {"transformer.h.0.attn.rope.freq_cis": torch.ones(64, 4, dtype=torch.complex64)}
    torch.save(
        {"model": original.state | buffers, "config": {"n_head": 5}, "iter": 9},
        tmp_path / "run_9.pt",
    )
    settings = {"norm": "layer"} if final_norm == "layer" else {}
    info = assert_matches(tmp_path, original, **settings).info
    assert (info.settings["variant"], info.step) == (variant, 9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda blob: blob[:-1], "bytes, but its .meta file describes"),
        (lambda blob: b"\xff" + blob[1:], "above 242"),
    ],
)
def test_a_damaged_ternary_blob(tmp_path, change, cause):
    path = save_base3(Original(originals.bitnet, variant="A", exported=True), tmp_path / "tiny.bin")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(dunnock.DunnockError, match=cause):
        dunnock.load(path, "bytes")


def save_qa(folder, **config):
    names = ("attn", ["norm1", "norm2"], "mlp", "pe")
    original = Original(
        originals.qa, **{"names": names, "residual": "P", "table_shape": (64, 30)} | config
    )
    (folder / "temp").mkdir()
    torch.save({f"_orig_mod.{k}": v for k, v in original.state.items()}, folder / "temp/model.pth")
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / "temp/optimizer.pth")
    words = ["[SEP]", "[END]", *map(str, range(254))]
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    library.add_special_tokens(words[:2])
    library.save(str(folder / "temp/tokenizer.json"))
    return original


@pytest.mark.parametrize(
    ("names", "table_shape", "residual"),
    [
        (("attention", ["norm1", "norm2"], "mlp", "positional_encoding"), (64, 30), "P"),
        (("multihead_attn", ["layernorm"], "mlp", "pe"), (1, 65, 30), "P"),
        (("mha", ["norm1", "norm2"], "mlp", None), (128, 30), "Q"),
        (
            (
                "multihead_attention",
                ["layer_normalization_1", "layer_normalization_2"],
                "MLP_block",
                "positional_enc",
            ),
            (1, 64, 30),
            "Q",
        ),
    ],
)
def test_students_qa_layouts(tmp_path, names, table_shape, residual):
    original = save_qa(tmp_path, names=names, table_shape=table_shape, residual=residual)
    assert_matches(tmp_path, original, tokenizer=None, num_heads=3, residual=residual)


CONFIGS = [
    "embed_size = 30\nnum_heads = 3",
    "import torch\n"
    'config = SimpleNamespace(**{"device": torch.cuda.x(), "embed_size": 512, "num_heads": 8})\n'
    'if config.device == "cpu":\n    config.embed_size = 30\n    config.num_heads = 3',
    "@dataclass\nclass Config:\n    num_heads: int = 3\nopen('ran', 'w')",
    "HEADS = 3\nbig = dict(embed_size=60, num_heads=6)\n"
    "def tiny():\n    return Config(embed_size=30, num_heads=HEADS)",
    '\ufeffconfig = {"num_heads": 5}\r\nconfig["num_heads"] = 3  # é\r\n',
]


@pytest.mark.parametrize("source", CONFIGS)
def test_a_nearby_config_gives_the_head_count_without_running(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    save_qa(tmp_path)
    (tmp_path / "config.py").write_bytes(source.encode())
    info = dunnock.load("temp/model.pth").info
    assert info.settings["n_head"] == 3
    assert "config.py" in info.assumptions[0]
    assert "--set residual=Q" in info.assumptions[1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "source",
    [
        "",
        "def (",
        "num_heads = 3\nif fast:\n    num_heads = 5",
        "num_heads = 3\nnum_heads *= 2",
        "embed_size = 60\nnum_heads = 3",
        "num_heads = pick()",
    ],
)
def test_a_head_count_that_is_not_clear_is_asked_for(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    save_qa(tmp_path)
    (tmp_path / "config.py").write_text(source)
    with pytest.raises(dunnock.DunnockError, match="--set n_head="):
        dunnock.load(".")
    with pytest.raises(dunnock.DunnockError, match="n_head is 4, which does not divide"):
        dunnock.load(".", settings={"n_head": 4})
