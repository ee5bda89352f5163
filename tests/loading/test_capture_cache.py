"""A capture is made once, and made again whenever anything that it came from changes."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import dunnock
import dunnock.capture
from support.models import random_ids
from support.own_model import LAYERS, NO_POSITIONS, last_rows, new_module, save_project

IDS = random_ids(40)
SECOND_RUN = f"""
import dataclasses, json, sys
import dunnock
model = dunnock.load(sys.argv[1], code=sys.argv[2])
print(json.dumps([
    "torch" in sys.modules, dataclasses.asdict(model.info), model.logits({IDS}).tobytes().hex(),
    model.tokenizer.encode("ab"),
]))
"""
ADAPTER = """
import tokenizers

class Shifted:
    def encode(self, text):
        return [len(text), *text.encode()]
    def decode(self, ids):
        return bytes(ids[1:]).decode()

def with_object():
    return Net(64, 2, 72), Shifted()

def with_library():
    table = {chr(255 - n): n for n in range(256)}
    return Net(64, 2, 72), tokenizers.Tokenizer(tokenizers.models.BPE(table, []))
"""


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], dunnock.capture.capture

    def counted(model, context):
        made.append(model.name)
        return capture(model, context)

    monkeypatch.setattr(dunnock.capture, "capture", counted)
    return made


def logits(folder, code="model.py", **arguments):
    model = dunnock.load(folder / "net.pt", "bytes", code=folder / code, **arguments)
    assert model.backend == "native"
    return model.logits(IDS)


@pytest.mark.parametrize(
    ("changes", "code"), [(NO_POSITIONS, "model.py:Net"), ({}, "model.py:with_library")]
)
def test_a_second_run_is_the_same_without_pytorch(tmp_path, caplog, changes, code):
    save_project(tmp_path, changes, extra=ADAPTER)
    first = dunnock.load(tmp_path / "net.pt", code=tmp_path / code)
    command = [sys.executable, "-c", SECOND_RUN, tmp_path / "net.pt", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported, info, bits, ids = json.loads(done.stdout)
    assert not imported
    assert info == json.loads(json.dumps(vars(first.info)))
    assert bits == first.logits(IDS).tobytes().hex()
    assert ids == first.tokenizer.encode("ab") == ([97, 98] if changes else [158, 157])
    assert done.stderr.splitlines() == first.info.assumptions == caplog.messages
    assert ("taken as 1024" in done.stderr) == bool(changes)


def test_a_tokenizer_that_is_only_code_is_built_again(tmp_path, captures):
    save_project(tmp_path, extra=ADAPTER)
    for _ in range(2):
        model = dunnock.load(tmp_path / "net.pt", code=tmp_path / "model.py:with_object")
        assert model.tokenizer.encode("ab") == [2, 97, 98]
    assert len(captures) == 1


def test_a_stale_entry_is_not_used(tmp_path, captures):
    def matches(module, count, **arguments):
        np.testing.assert_allclose(logits(tmp_path, **arguments), last_rows(module, IDS), atol=2e-5)
        assert len(captures) == count

    module = save_project(tmp_path)
    matches(module, 1)
    matches(module, 1, threads=1, cache_mb=5)
    matches(new_module(heads=4)[0], 2, settings={"heads": 4})
    matches(save_project(tmp_path, seed=1), 3)
    other = LAYERS.replace("relu", "tanh")  # of the same size, and perhaps in the same second
    (tmp_path / "layers.py").write_text(other)
    matches(new_module(layers=other, seed=1)[0], 4)


def test_a_config_that_appears_replaces_what_was_assumed(tmp_path, captures):
    module = save_project(tmp_path, {"width, heads, block_size": "width, block_size, heads=4"})
    torch.save(module.state_dict(), tmp_path / "net.pt")
    logits(tmp_path)
    (tmp_path / "log.json").write_text("{}")
    logits(tmp_path)
    assert len(captures) == 1
    (tmp_path / "hparams.yaml").write_text("heads: 2")
    np.testing.assert_allclose(logits(tmp_path), last_rows(module, IDS), atol=2e-5)


def test_a_file_that_the_code_reads_through_a_library_is_watched(tmp_path):
    reads = "= int(pathlib.Path(__file__).with_name('heads.txt').read_text())"
    save_project(tmp_path)
    source = (tmp_path / "model.py").read_text().replace("= heads", reads)
    (tmp_path / "model.py").write_text(f"import pathlib{source}")
    for heads in (2, 4):
        (tmp_path / "heads.txt").write_text(str(heads))
        expected = last_rows(new_module(heads=heads)[0], IDS)
        np.testing.assert_allclose(logits(tmp_path), expected, atol=2e-5)


def test_the_same_words_in_another_folder_are_other_code(tmp_path, monkeypatch):
    modules = [save_project(tmp_path / "a"), save_project(tmp_path / "b", {"(x + ": "(x - "})]
    for name, module in zip("ab", modules, strict=True):
        monkeypatch.chdir(tmp_path / name)
        model = dunnock.load(tmp_path / "a/net.pt", "bytes", code="model.py")
        np.testing.assert_allclose(model.logits(IDS), last_rows(module, IDS), atol=2e-5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-5000] + bytes(16) + content[-4984:],
        lambda content: content.replace(b"assumptions", b"assumptionz"),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, cache_folder, captures, damage):
    save_project(tmp_path)
    expected = logits(tmp_path)
    (entry,) = cache_folder.rglob("*.dunnock")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(logits(tmp_path), expected)
    assert len(captures) == 2
