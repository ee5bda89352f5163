"""`dunnock pack`: one file that gives the very logits of the model that it was made from."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import dunnock
from dunnock.cli.main import main
from dunnock.store import is_stored
from support import own_model
from support.models import random_ids
from support.needs import shared

FAMILIES = [
    *("nanogpt-char", "nanochat-moe", "bitnet-d", "irex-prefix", "qa-p", "nanochat-2026-03"),
    *("rasbt", "lecture-gpt"),
]
WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from dunnock.cli.main import main
sys.exit(main())
"""


def pack(*arguments):
    return main(["pack", *map(str, arguments)])


def assert_alike(packed, original, prompt):
    ids = random_ids(20, original.tokenizer.size)
    assert np.array_equal(packed.logits(ids), original.logits(ids))
    first, second = (each.generate(prompt, seed=0, max_tokens=8) for each in (packed, original))
    assert dataclasses.replace(first, timing=None) == dataclasses.replace(second, timing=None)
    assert packed.info.defaults == original.info.defaults
    assert (packed.info.bits, packed.info.mean_kl) == (original.info.bits, original.info.mean_kl)
    assert packed.info.context == original.info.context


@pytest.mark.usefixtures("gpt2_folder")
@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(tmp_path, name, bits):
    folder = shared(f"checkpoints/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    settings = expected["load"]["set"]
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    assert pack(folder, "-o", tmp_path / "pack", "--bits", bits, *flags) == 0
    original = dunnock.load(folder, settings=settings, bits=bits)
    assert_alike(dunnock.load(tmp_path / "pack"), original, expected["prompt"])


def test_a_pack_can_be_narrowed_later(tiny_folder, tmp_path, capsys):
    wide, narrow = tmp_path / "modèle large.dunnock", tmp_path / "narrow.dunnock"
    assert pack(tiny_folder, "--tokenizer", "bytes", "-o", wide) == 0
    assert pack(wide, "--bits", 8, "-o", narrow) == 0
    assert f"Wrote {narrow}" in capsys.readouterr().err
    assert narrow.stat().st_size < wide.stat().st_size / 2
    assert_alike(dunnock.load(narrow), dunnock.load(tiny_folder, "bytes", bits=8), "Hi")


def test_a_captured_model_runs_without_pytorch_or_its_code(tmp_path):
    project, path = tmp_path / "project", tmp_path / "net.dunnock"
    module = own_model.save_project(project)
    checkpoint, code = project / "net.pt", str(project / "model.py")
    assert pack(checkpoint, "--code", code, "-o", path) == 0
    assert_alike(dunnock.load(path), dunnock.load(checkpoint, code=code), "Hi")
    shutil.rmtree(project)
    arguments = ["run", path, "-p", "Hi", "-t", "0", "-n", "12", "--json"]
    command = [sys.executable, "-c", WITHOUT_PYTORCH, *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    assert json.loads(output)["tokens"] == own_model.greedy(module, b"Hi", 12, 72)


def test_only_another_pack_is_ever_replaced(tiny_copy, tmp_path, capsys):
    def refusal(source, output):
        assert pack(source, "--tokenizer", "bytes", "-o", output) == 2
        return capsys.readouterr().err

    weights, path, link = tiny_copy / "model.safetensors", tmp_path / "pack", tmp_path / "link"
    before = weights.read_bytes()
    assert "is not a pack" in refusal(tiny_copy, weights)
    assert "is a folder" in refusal(tiny_copy, tmp_path)
    assert "no folder" in refusal(tiny_copy, tmp_path / "absent/pack")
    assert weights.read_bytes() == before

    assert pack(tiny_copy, "--tokenizer", "bytes", "-o", path) == 0
    link.symlink_to(path)
    size = path.stat().st_size
    assert "the model itself" in refusal(path, link)
    assert pack(tiny_copy, "--bits", 3, "-o", path) == 2
    assert path.stat().st_size == size
    assert pack(tiny_copy, "--tokenizer", "bytes", "--bits", 8, "-o", link) == 0
    assert link.is_symlink()
    assert is_stored(path)
    assert path.stat().st_size < size
