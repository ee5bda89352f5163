"""Packing and generating through the command, with no extra. Each wheel must pass these."""

import subprocess
from pathlib import Path

from dunnock.store import open_stored, save
from fuzz.packs import with_facts
from support.commands import DUNNOCK
from support.models import save_recital

SAMPLE = Path(__file__).parents[1] / "store" / "version-1.dunnock"


def output_of(*arguments):
    command = [*DUNNOCK, *map(str, arguments)]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, encoding="utf-8", timeout=120)


def test_a_checkpoint_is_packed_and_run(tmp_path):
    folder, pack = save_recital(tmp_path / "mon modèle", "héron".encode()), tmp_path / "é.dunnock"
    output_of("pack", folder, "--tokenizer", "bytes", "--bits", 8, "-o", pack)
    assert "héronhéron" in output_of("run", pack, "-p", "a", "-n", 12)


def test_a_pack_that_another_machine_wrote_gives_numpys_text(tmp_path):
    save(pack := tmp_path / "sample.dunnock", with_facts(open_stored(SAMPLE)))
    run = "run", pack, "-p", "a", "-n", 12, "--seed", 0, "--temperature", 2, "--ignore-eos"
    native, numpy = (output_of(*run, "--backend", name) for name in ("native", "numpy"))
    assert native == numpy
    assert len(set(native)) > 2
