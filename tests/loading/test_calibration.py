"""`bits=4`, from the checkpoint to the cache and back."""

import copy
import functools
import json
import logging
import subprocess

import numpy as np
import pytest

import dunnock
from dunnock.cli.main import main
from dunnock.loading import calibration
from support import models, own_model
from support.commands import started
from support.models import mean_kl, random_ids, reference_logits
from support.needs import shared

IDS = random_ids(100)


@pytest.fixture
def calibrations(monkeypatch):
    """The texts of each calibration that is made. They are shorter than usual."""
    made, observed = [], calibration._observed

    def recording(backend, texts, plan):
        made.append(texts)
        return observed(backend, texts, plan)

    monkeypatch.setattr(calibration, "_observed", recording)
    monkeypatch.setattr(calibration, "_TOKENS", 2048)
    monkeypatch.setattr(calibration, "_HELD_OUT_TOKENS", 256)
    return made


def load(folder, **arguments):
    return dunnock.load(folder, "bytes", bits=4, **{"threads": 1} | arguments)


def entries(cache_folder):
    return [path for path in cache_folder.glob("*/*") if path.name != "lock"]


def as_in_q4_0(module):
    """The linears of its layers, rounded as llama.cpp does."""
    module = copy.deepcopy(module)
    for weight in (each.detach() for each in module.model.layers.parameters() if each.ndim == 2):
        for group in weight.split(32, dim=1):
            step = group.gather(1, group.abs().argmax(1, keepdim=True)) / -8
            group.copy_((group / step).round().clamp(-8, 7) * step)
    return module


def test_it_is_closer_than_q4_0_and_knows_how_close(tiny_folder, tiny_reference, tiny):
    def cost(logits):
        ids = [text.tokens for text in texts]
        return np.mean([mean_kl(reference_logits(tiny_reference, x), logits(x)) for x in ids])

    model = load(tiny_folder)
    texts = tiny.candidates([1], max_tokens=100, samples=8, seed=5, temperature=1, top_k=0)
    plain = functools.partial(reference_logits, as_in_q4_0(tiny_reference))
    assert cost(model.logits) < 0.8 * cost(plain)
    assert model.info.mean_kl == pytest.approx(cost(model.logits), rel=0.25)
    assert (model.info.bits, tiny.info.bits, tiny.info.mean_kl) == (4, 0, None)
    assert "4 bits" in repr(model)


def test_it_is_made_once_for_every_back_end_and_thread_count(tiny_folder, calibrations):
    first = load(tiny_folder).logits(IDS)
    assert np.array_equal(load(tiny_folder, threads=3).logits(IDS), first)
    assert mean_kl(first, load(tiny_folder, backend="numpy", threads=None).logits(IDS)) < 0.003
    assert len(calibrations) == 1


def test_with_no_cache_it_is_made_again_the_same(tiny_folder, calibrations, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "0")
    first = load(tiny_folder).logits(IDS)
    assert np.array_equal(load(tiny_folder, threads=3, cache_mb=1).logits(IDS), first)
    assert len(calibrations) == 2


@pytest.mark.parametrize("change", ["weight", "gain", "setting", "start", "context", "damage"])
def test_whatever_it_depends_on_renews_it(tiny_copy, calibrations, cache_folder, change):
    def nudge(tensors):
        name = "layers.1.mlp.down_proj" if change == "weight" else "norm"
        tensors[f"model.{name}.weight"].flat[-1] += 1

    load(tiny_copy)
    if change in ("weight", "gain"):
        models.edit_tensors(tiny_copy, nudge)
    elif change == "damage":
        (entry,) = entries(cache_folder)
        entry.write_bytes(entry.read_bytes()[:-100])
    else:
        settings = {"setting": "rms_norm_eps", "start": "bos_token_id"}
        name = settings.get(change, "max_position_embeddings")
        for file in tiny_copy.glob("*config.json"):
            models.edit_json(file, **{name: 0.5 if change == "setting" else 99})
    load(tiny_copy)
    load(tiny_copy)
    assert len(calibrations) == 2


def test_a_copy_elsewhere_shares_it(tiny_folder, tiny_copy, calibrations):
    assert load(tiny_folder).info.file != load(tiny_copy).info.file
    assert len(calibrations) == 1


@pytest.mark.parametrize("place", ["dunnock.quantise.int4.rounded", "os.fsync"])
def test_an_interrupt_leaves_nothing(tiny_folder, calibrations, cache_folder, monkeypatch, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(place, interrupt)
        with pytest.raises(KeyboardInterrupt):
            load(tiny_folder)
    assert not entries(cache_folder)
    load(tiny_folder)
    assert (len(calibrations), len(entries(cache_folder))) == (2, 1)


@pytest.mark.usefixtures("calibrations")
def test_a_cache_that_cannot_be_written_is_a_notice(tiny_folder, tmp_path, monkeypatch, caplog):
    expected = load(tiny_folder).logits(IDS)
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path / "file"))
    assert np.array_equal(load(tiny_folder).logits(IDS), expected)
    assert "The 4-bit model cannot be kept" in caplog.text


def test_two_processes_at_once_and_neither_imports_pytorch(tiny_folder, cache_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    arguments = "run", tiny_folder, "--tokenizer", "bytes", "--bits", 4, "-p", "Hi", "--seed", 0
    both = [started(*arguments, "--json", "--threads", 1, stdin=subprocess.DEVNULL) for _ in "ab"]
    results = [each.communicate(timeout=120) for each in both]
    assert [each.returncode for each in both] == [0, 0]
    first, second = (json.loads(output)["tokens"] for output, _ in results)
    assert first == second
    assert len(entries(cache_folder)) == 1
    imports = b"".join(errors for _, errors in results)
    assert b" threadpoolctl\n" in imports
    assert b" torch\n" not in imports


def test_a_great_cost_is_said_at_every_load(tiny_copy, tmp_path, calibrations, caplog):
    def sharpen(factor):
        def change(tensors):
            tensors["lm_head.weight"] *= factor

        models.edit_tensors(tiny_copy, change)

    sharpen(0.5)
    load(tiny_copy)
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    sharpen(20)
    pack = str(tmp_path / "pack")
    for _ in range(2):
        load(tiny_copy)
    assert caplog.text.count("far more than usual") == 2
    assert "see with `dunnock check` whether 8 bits do better" in caplog.text
    assert main(["pack", str(tiny_copy), "--tokenizer", "bytes", "--bits", "4", "-o", pack]) == 0
    caplog.clear()
    assert f"{dunnock.load(pack).info.mean_kl:.2g} nats" in caplog.text
    assert len(calibrations) == 2


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_great_cost_of_8_bits_is_said_too(tiny_copy, caplog, backend):
    def shift_a_channel(tensors):
        """The model is the same, but one input of its MLP is huge."""
        tensors["model.layers.0.post_attention_layernorm.weight"][3] *= 4096
        for name in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{name}_proj.weight"][:, 3] /= 4096

    dunnock.load(tiny_copy, "bytes", bits=8, backend=backend)
    assert "usual" not in caplog.text
    models.edit_tensors(tiny_copy, shift_a_channel)
    narrow = dunnock.load(tiny_copy, "bytes", bits=8, backend=backend)
    assert "8 bits cost this model far more than usual" in caplog.text
    assert mean_kl(dunnock.load(tiny_copy, "bytes").logits(IDS), narrow.logits(IDS)) > 0.1


def test_a_pack_tells_its_width_and_keeps_it(tiny_folder, tmp_path, capsys):
    wide, narrow = str(tmp_path / "wide"), str(tmp_path / "narrow")
    assert main(["pack", str(tiny_folder), "--tokenizer", "bytes", "-o", wide]) == 0
    assert main(["pack", wide, "--bits", "4", "-o", narrow]) == 0
    assert main(["inspect", narrow, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["bits"], facts["mean_kl"]) == (4, load(tiny_folder).info.mean_kl)
    with pytest.raises(dunnock.DunnockError, match=r"at 4 bits are fixed\. Drop --bits 8"):
        dunnock.load(narrow, bits=8)


def test_a_model_with_nothing_to_narrow_says_so(tmp_path, calibrations, caplog):
    folder = models.save_recital(tmp_path / "model", [3, 4, 5])
    wider = dunnock.load(folder, "bytes", bits=8)
    assert np.array_equal(load(folder).logits(IDS), wider.logits(IDS))
    assert "the same at 4 bits as at 8" in caplog.text
    assert not calibrations


@pytest.mark.parametrize("context", [1, 2, 7])
def test_a_tiny_context(tiny_folder, tiny, calibrations, context):
    model = load(tiny_folder, settings={"context": context})
    assert max(len(text.ids) for text in calibrations[0]) == context
    assert sum(len(text.ids) for text in calibrations[0]) >= 2048
    assert mean_kl(tiny.logits(IDS[:context]), model.logits(IDS[:context])) < 0.3


def test_a_live_module(calibrations):
    module, _ = own_model.new_module()
    expected = own_model.last_rows(module, IDS[:20])
    for _ in range(2):
        assert 1e-5 < mean_kl(expected, load(module).logits(IDS[:20])) < 0.005
    assert len(calibrations) == 1


def test_a_two_way_model_is_calibrated_on_two_way_prompts(calibrations, monkeypatch):
    monkeypatch.setattr("dunnock.quantise.int4._FEWEST_WEIGHTS", 0)
    folder = shared("checkpoints/irex-prefix")
    settings = json.loads((folder / "expected.json").read_text())["load"]["set"]
    separator = dunnock.load(folder, settings=settings, bits=4).tokenizer.token_id("<sep>")
    assert all(two_way > 1 and ids[two_way - 1] == separator for ids, two_way in calibrations[0])


@pytest.mark.parametrize("name", ["moe-top2", "char-gru", "looped-parallel"])
def test_captured_models(name, calibrations, monkeypatch, caplog):
    monkeypatch.setattr("dunnock.quantise.int4._FEWEST_WEIGHTS", 0)
    folder = shared(f"zoo/{name}")
    how = json.loads((folder / "expected.json").read_text())["load"]
    tokenizer = folder / how["tokenizer"] if "tokenizer" in how else None
    arguments = {"code": folder / how["code"], "settings": how["set"], "threads": 1, "bits": 4}
    for _ in range(2):
        model = dunnock.load(folder / how["path"], tokenizer, **arguments)
    assert len(calibrations) == 1
    assert "the same at 4 bits" not in caplog.text
    arrays = np.load(folder / "expected.npz")
    found = model.logits(arrays["ids"])[arrays["positions"]]
    assert mean_kl(arrays["logits"][:, : found.shape[1]], found) < 0.08
