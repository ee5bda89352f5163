"""`code=`: capture, the fallback, the context, the defaults, and what other sources make of it."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

import dunnock
import dunnock.capture
from dunnock.loading import checked_source, prepare
from dunnock.loading.own_defaults import assumed_defaults
from dunnock.store import save
from dunnock.text import open_tokenizer
from support import models
from support.commands import dunnock_command
from support.originals import save_nanogpt
from support.own_model import (
    LEAKS,
    NO_POSITIONS,
    UNSUPPORTED,
    last_rows,
    new_module,
    save_project,
)

IDS = models.random_ids(60)


def load(folder, **arguments):
    return dunnock.load(folder / "net.pt", "bytes", code=folder / "model.py", **arguments)


def refused(cause, *arguments, **more):
    with pytest.raises(dunnock.DunnockError, match=cause):
        dunnock.load(*arguments, **more)


@pytest.mark.parametrize("backend", ["auto", "numpy", "module"])
def test_it_matches_the_module(tmp_path, backend):
    module = save_project(tmp_path)
    model = load(tmp_path, backend=backend)
    assert model.backend == backend.replace("auto", "native")
    np.testing.assert_allclose(model.logits(IDS), last_rows(module, IDS), atol=2e-5)
    info = model.info
    assert (info.family, info.step, info.context, info.settings["heads"]) == ("Net", 7, 72, 2)
    assert info.parameters == sum(each.numel() for each in module.parameters())


def test_a_live_module_is_captured_and_never_cached(cache_folder):
    module, _ = new_module()
    model = dunnock.load(module, "bytes", bits=8)
    assert model.backend == "native"
    assert 1e-4 < np.abs(model.logits(IDS) - last_rows(module, IDS)).max() < 0.1
    assert not list(cache_folder.rglob("*.dunnock"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (LEAKS, r"read later tokens.*model.py:\d+: mixed = F.scaled"),
        (UNSUPPORTED, r"bessel_j0.*model.py:\d+: return self.out"),
    ],
)
def test_what_cannot_be_captured_falls_back_aloud(tmp_path, caplog, cache_folder, changes, cause):
    module = save_project(tmp_path, changes)
    model = load(tmp_path, bits=8)
    assert model.backend == "module"
    np.testing.assert_allclose(model.logits(IDS), last_rows(module, IDS), atol=1e-5)
    (notice,) = [line for line in caplog.messages if "natively" in line]
    assert "bits=8 is not applied" in notice
    assert not list(cache_folder.rglob("*.dunnock"))
    for backend in ("native", "numpy"):
        with pytest.raises(dunnock.DunnockError, match=cause) as error:
            load(tmp_path, backend=backend)
        assert str(error.value).startswith(notice.partition(" So it runs")[0])
    code = str(tmp_path / "model.py")
    with pytest.raises(dunnock.DunnockError, match="cannot be packed"):
        prepare(checked_source(tmp_path, "bytes", code), 8)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda found: dataclasses.replace(found, logits=found.logits * 1.01), "does not match"),
        (lambda _: {}["oops"], "failed with KeyError"),
    ],
)
def test_a_faulty_capture_never_runs(tmp_path, monkeypatch, caplog, cache_folder, fault, cause):
    module, capture = save_project(tmp_path), dunnock.capture.capture
    monkeypatch.setattr(dunnock.capture, "capture", lambda *given: fault(capture(*given)))
    model = load(tmp_path)
    assert (model.backend, cause in caplog.text) == ("module", True)
    np.testing.assert_allclose(model.logits(IDS), last_rows(module, IDS), atol=1e-5)
    assert not list(cache_folder.rglob("*.dunnock"))
    with pytest.raises(dunnock.DunnockError, match=cause):
        load(tmp_path, backend="native")


@pytest.mark.parametrize("backend", ["auto", "module"])
def test_a_context_that_nothing_records_is_assumed_aloud(tmp_path, caplog, backend):
    save_project(tmp_path, NO_POSITIONS)
    assert load(tmp_path, backend=backend, settings={"context": 90}).info.context == 90
    assert "--set context" not in caplog.text
    assert load(tmp_path, backend=backend).info.context == 1024
    assert "taken as 1024" in caplog.text


def test_a_long_context_is_cut_to_what_is_verified(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("dunnock.loading.capturing._LONGEST_UNASKED", 128)
    monkeypatch.setattr("dunnock.loading.capturing.ASSUMED_CONTEXT", 64)
    save_project(tmp_path, block_size=200)
    assert load(tmp_path).info.context == 128
    assert "128 only. --set context=N chooses up to 200" in caplog.text
    assert load(tmp_path, settings={"context": 200}).info.context == 200


@pytest.mark.parametrize(
    ("specials", "adds", "template", "stops"),
    [
        ([], None, "{prompt}", ()),
        (["<|endoftext|>", "<|bos|>"], None, "<|bos|>{prompt}", (2,)),
        (["<s>", "</s>"], "<s> $A </s>", "<s>{prompt}", (2,)),
        (["[PAD]", "[EOS]"], None, "{prompt}", (2,)),
    ],
)
def test_the_start_and_end_are_the_tokenizers_own(specials, adds, template, stops):
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    library.add_special_tokens(specials)
    if adds:
        marks = [(name, library.token_to_id(name)) for name in specials]
        library.post_processor = tokenizers.processors.TemplateProcessing(adds, None, marks)
    defaults, said = assumed_defaults(open_tokenizer(library, 3), 3)
    assert defaults == {"template": template, "stop_tokens": stops}
    assert ("--template and --stop-tokens" in "".join(said)) == bool(specials)


def test_a_hugging_face_model_of_no_family(tmp_path):
    reference = models.save_random(tmp_path, "gpt_neox", num_hidden_layers=1)
    models.edit_json(tmp_path / "generation_config.json", eos_token_id=9, top_p=0.5, do_sample=True)
    model = dunnock.load(tmp_path, "bytes", backend="native")
    np.testing.assert_allclose(
        model.logits(IDS), models.reference_logits(reference, IDS), atol=2e-4
    )
    assert model.info.defaults == {"stop_tokens": (9,), "top_p": 0.5}
    assert model.generate("", max_tokens=1).prompt_tokens == [1]
    models.edit_json(tmp_path / "config.json", model_type="my-own")
    refused("my-own", tmp_path, "bytes")


def test_a_known_hugging_face_model_can_run_as_its_module(tiny_folder, tiny):
    model = dunnock.load(tiny_folder, "bytes", backend="module")
    assert model.backend == "module"
    np.testing.assert_allclose(model.logits(IDS), tiny.logits(IDS), atol=2e-4)


def test_what_needs_code_says_so(tmp_path, monkeypatch):
    save_project(tmp_path)
    refused("no family.*--code model.py", tmp_path / "net.pt")
    refused("holds none.*--code", save_nanogpt(tmp_path / "gpt.pt"), backend="module")
    refused("code must be text", tmp_path, code=torch.nn.Linear)
    monkeypatch.setitem(sys.modules, "torch", None)
    refused(r"needs torch.*dunnock\[torch\]", tmp_path / "net.pt", code=tmp_path / "model.py")


def test_a_pack_runs_and_refuses_what_it_cannot_apply(tmp_path):
    save_project(tmp_path)
    source = checked_source(tmp_path / "net.pt", "bytes", tmp_path / "model.py")
    wide, narrow = tmp_path / "wide.dunnock", tmp_path / "narrow.dunnock"
    save(wide, prepare(source, None))
    save(narrow, prepare(source, 8))
    np.testing.assert_array_equal(dunnock.load(wide).logits(IDS), load(tmp_path).logits(IDS))
    expected = load(tmp_path, bits=8).logits(IDS)
    for model in (dunnock.load(narrow), dunnock.load(narrow, bits=8), dunnock.load(wide, bits=8)):
        np.testing.assert_array_equal(model.logits(IDS), expected)
    for flag, conflict in {
        "--tokenizer": {"tokenizer": "bytes"},
        "--code": {"code": "model.py"},
        "--set": {"settings": {"heads": 4}},
        "--backend module": {"backend": "module"},
        "--bits 0": {"bits": 0},
    }.items():
        refused(f"is a pack.*Drop {flag}", narrow, **conflict)


def test_every_command_takes_code(tmp_path):
    save_project(tmp_path)
    model = ("net.pt", "--code", "model.py", "--tokenizer", "bytes", "--trust-remote-code")
    expected = load(tmp_path, trust_remote_code=True).generate("Hi", max_tokens=5, seed=1)
    options = ("-n", 5, "--seed", 1, "--json", "--repl")
    status, text, errors = dunnock_command(
        "run", *model, *options, stdin=b"/reload\nHi\n", cwd=tmp_path
    )
    assert (status, json.loads(text)["tokens"], errors.count("Loaded")) == (0, expected.tokens, 2)
    facts = json.loads(dunnock_command("inspect", *model, "--json", cwd=tmp_path)[1])
    assert (facts["family"], facts["backend"], facts["context"]) == ("Net", "native", 72)
    assert dunnock_command("chat", *model, "-p", "Hi", "-n", 3, cwd=tmp_path)[0] == 0
    assert "decode" in dunnock_command("bench", *model, "--repeats", 1, cwd=tmp_path)[1]


def test_the_manuals_adapter(tmp_path):
    module = save_project(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/your-own-model.md").read_text()
    (tmp_path / "adapter.py").write_text(manual.split("```python\n")[1].split("```")[0])
    model = dunnock.load(tmp_path / "net.pt", code=tmp_path / "adapter.py:load", backend="native")
    np.testing.assert_allclose(model.logits(IDS), last_rows(module, IDS), atol=2e-5)


def test_an_edited_file_is_judged_by_its_new_lines(tmp_path):
    """As after `/reload`. No random text takes the branch, so only its source can tell."""
    test = "ids.sum() == 0"
    save_project(tmp_path, {"        x = self.t": f"        assert not {test}\n        x = self.t"})
    assert load(tmp_path).backend == "native"
    branch = f"        if {test}: ids = ids + 1\n        x = self.t"
    save_project(tmp_path, {"        x = self.t": branch})
    with pytest.raises(dunnock.DunnockError, match=r"steer the code, at model\.py:\d+: if ids"):
        load(tmp_path, backend="native")


def test_a_line_is_the_users_whatever_their_folder_is_called(tmp_path):
    save_project(folder := tmp_path / "einops-gpt", UNSUPPORTED)
    with pytest.raises(dunnock.DunnockError, match=r"at model\.py:\d+: .*bessel_j0"):
        load(folder, backend="native")


@pytest.mark.parametrize("context", ["long", 0, None])
def test_a_context_that_is_no_length(tmp_path, context):
    save_project(tmp_path)
    with pytest.raises(dunnock.DunnockError, match="context must be"):
        load(tmp_path, settings={"context": context})
