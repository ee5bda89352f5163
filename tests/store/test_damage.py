"""A file that is damaged, or sound but inconsistent, gives one error that names it."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest

import dunnock
from dunnock import DunnockError
from dunnock.checkpoints.safetensors import read_safetensors
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.store import container, is_stored, open_stored
from support.plans import run

VERSION_1 = Path(__file__).with_name("version-1.dunnock")
CONTENT = VERSION_1.read_bytes()
AT_4_BITS = VERSION_1.with_name("version-1-int4.dunnock")
ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**40, 1.5, "", "0", "token", [], [0], [[]], {}]


def parts_of(path):
    tensors = {name: each.read() for name, each in read_safetensors(WeightFile(path)).items()}
    entries = {name: container.entry_of(each) for name, each in tensors.items() if name.isdigit()}
    return json.loads(tensors["manifest"].tobytes()), entries


PARTS = {path: parts_of(path) for path in (VERSION_1, AT_4_BITS)}
MANIFEST = PARTS[VERSION_1][0]


@pytest.fixture
def rewritten(tmp_path, monkeypatch):
    """A sample with one entry of its manifest changed, and a checksum to match."""
    monkeypatch.setattr("os.fsync", lambda _: None)

    def rewrite(place, new, sample=VERSION_1):
        original, entries = PARTS[sample]
        manifest = holder = copy.deepcopy(original)
        for key in place[:-1]:
            holder = holder[key]
        holder[place[-1]] = new
        container.write(tmp_path / "pack", manifest, entries)
        return tmp_path / "pack"

    return rewrite


def places(content, above=()):
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            yield (*above, key)
            yield from places(content[key], (*above, key))


def op(name):
    return "ops", next(n for n, each in enumerate(MANIFEST["ops"]) if each["op"] == name)


def test_any_cut_or_flipped_bit_is_noticed(tmp_path):
    generator = random.Random(0)
    offsets = [*range(80), *generator.sample(range(len(CONTENT)), 120), len(CONTENT) - 1]
    for offset in offsets:
        flipped = bytearray(CONTENT)
        flipped[offset] ^= 1 << generator.randrange(8)
        for content in (flipped, CONTENT[:offset]):
            (tmp_path / "pack").write_bytes(content)
            with pytest.raises(DunnockError, match="pack"):
                open_stored(tmp_path / "pack")


def test_a_newer_version_is_refused_by_name(tmp_path):
    newer = CONTENT.replace(b'"1","written_by":"0.1.0"', b'"2","written_by":"7.3.0"')
    (tmp_path / "pack").write_bytes(newer[:200])  # the rest may be laid out in any way
    assert is_stored(tmp_path / "pack")
    with pytest.raises(DunnockError, match=r"by Dunnock 7\.3\.0 and uses version 2 .* Upgrade"):
        dunnock.load(tmp_path / "pack")


@pytest.mark.parametrize(
    ("place", "new", "message"),
    [
        (("ops", 0, "op"), "turn", "the op 'turn'.*Upgrade"),
        (("ops", 0, "dose"), 1, "the field 'dose'.*Upgrade"),
        ((*op("map"), "program", 0, 0), "cube", "the function 'cube'.*Upgrade"),
        (("matrices", 0, "format"), "int3", "format 'int3'.*Upgrade"),
        (("tokenizer", "kind"), "morse", "kind 'morse'.*Upgrade"),
        (("kind",), "draft", "holds a 'draft', not a model"),
        (("context",), 7, "damaged"),
        (("start_token",), 5, "damaged"),
        (("two_way",), True, "no two-way prompt"),
        ((*op("hash"), "modulus"), 8, "table of 8 entries is indexed up to 9"),
        ((*op("attention"), "channel"), 2, "numbered from 0"),
        (("plan", "values", 1, 1), [1], "damaged"),
        (("plan", "outputs"), {}, "lacks 'logits'"),
    ],
)
def test_what_is_unknown_or_inconsistent_is_named(rewritten, place, new, message):
    with pytest.raises(DunnockError, match=message):
        open_stored(rewritten(place, new))


@pytest.mark.parametrize(
    ("place", "new", "message"),
    [
        (("ops", 1, "matrix"), 1, "a lookup, does not fit"),
        (("ops", 3, "exact"), 2, "a head, does not fit"),
        (("matrices", 0, "parts"), ["0", "0"], "a head, does not fit"),
        (("matrices", 1, "multipliers"), "1", "has the type uint8"),
        (("matrices", 1, "columns"), 65, "has the shape"),
    ],
)
def test_4_bits_are_checked_too(rewritten, place, new, message):
    with pytest.raises(DunnockError, match=message):
        open_stored(rewritten(place, new, AT_4_BITS))


def test_a_4_bit_row_whose_sum_could_overflow_is_refused(monkeypatch):
    monkeypatch.setattr("dunnock.store.matrices.MOST_INT4_COLUMNS", 7)
    with pytest.raises(DunnockError, match="4-bit matrix has 8 columns"):
        open_stored(AT_4_BITS)


@pytest.mark.parametrize(("sample", "count"), [(VERSION_1, 250), (AT_4_BITS, 75)])
def test_whatever_opens_also_runs(rewritten, sample, count):
    generator, everywhere = random.Random(0), list(places(PARTS[sample][0]))
    refused = 0
    for place in generator.sample(everywhere, count):
        try:
            plan = open_stored(rewritten(place, generator.choice(ODD_VALUES), sample)).plan
        except DunnockError:
            refused += 1
        else:
            whole = type(plan)({"out": plan.outputs["logits"]}, plan.half_cache)
            assert run(whole, 1).dtype == np.float32
    assert 0.6 * count < refused < count
