"""What is saved comes back, in this release and in every later one."""

import dataclasses
import os
import tracemalloc
import typing
from pathlib import Path

import numpy as np
import pytest
import safetensors

import dunnock
from dunnock import DunnockError, plan
from dunnock.plan import ops
from dunnock.store import Stored, forms, is_stored, open_head, open_stored, save, save_head
from support.stored import CONTEXT, sample, sample_at_4_bits, sample_head, spelled_out, ternary

VERSION_1 = Path(__file__).with_name("version-1.dunnock")


def of_matrix(matrix):
    return Stored(plan.Plan({"logits": plan.lookup(matrix, plan.position())}), 1, {})


def assert_is_the_sample(stored):
    expected = sample()
    assert spelled_out(stored.plan) == spelled_out(expected.plan)
    assert (stored.context, stored.start_token, stored.two_way) == (CONTEXT, 0, False)
    assert stored.facts == expected.facts
    assert (stored.tokenizer.encode("é a"), stored.tokenizer.specials) == ([2, 3, 1], {"<s>": 0})


def test_a_model_comes_back_with_all_that_it_shares(tmp_path):
    save(tmp_path / "mön modèle", sample())
    assert_is_the_sample(open_stored(tmp_path / "mön modèle"))
    assert os.listdir(tmp_path) == ["mön modèle"]


def test_version_1_still_opens():
    assert_is_the_sample(open_stored(VERSION_1))


def test_a_whole_pack_of_version_1_still_runs():
    """`dunnock pack --bits 8` wrote it from `save_recital`, with a full stop as its end token."""
    model = dunnock.load(VERSION_1.with_name("version-1-whole.dunnock"))
    assert model.generate("a", max_tokens=12).text == "héronhéron"
    info = model.info
    assert (info.family, info.parameters, info.bits, info.context) == ("llama", 7188, 8, 2048)
    assert list(info.defaults["stop_tokens"]) == [ord(".")]


def test_4_bits_come_back_and_still_open(tmp_path):
    save(tmp_path / "pack", sample_at_4_bits())
    for path in (tmp_path / "pack", VERSION_1.with_name("version-1-int4.dunnock")):
        assert spelled_out(open_stored(path).plan) == spelled_out(sample_at_4_bits().plan)


def test_a_draft_head_comes_back_alone_or_in_a_pack_and_still_opens(tmp_path):
    save_head(tmp_path / "head", sample_head())
    save(tmp_path / "pack", dataclasses.replace(sample(), draft_head=sample_head()))
    assert_is_the_sample(packed := open_stored(tmp_path / "pack"))
    old = open_head(VERSION_1.with_suffix(".draft"))
    for head in (open_head(tmp_path / "head"), packed.draft_head, old):
        assert spelled_out(head.plan) == spelled_out(sample_head().plan)
        assert (head.context, head.vocabulary.tolist(), head.rows) == (64, [0, 2, 3], 5)
        assert (head.model, head.fingerprint) == ("ckpt.pt", "0123456789abcdef")
    assert open_head(tmp_path / "pack") is None


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"vocabulary": np.array([0, 2, 5])}, "token out of range"),
        ({"vocabulary": np.array([0, -1, 3])}, "token out of range"),
        ({"vocabulary": np.array([0, 2])}, "shape"),
        ({"rows": 6}, "indexed up to 6"),
        ({"plan": sample().plan}, "damaged"),
    ],
)
def test_a_draft_head_whose_parts_do_not_fit_is_refused(tmp_path, change, fault):
    save_head(tmp_path / "head", dataclasses.replace(sample_head(), **change))
    with pytest.raises(DunnockError, match=fault):
        open_head(tmp_path / "head")


def test_no_model_may_ask_to_be_given_floats(tmp_path):
    save(tmp_path / "pack", Stored(sample_head().plan, 4, {}))
    with pytest.raises(DunnockError, match="other inputs"):
        open_stored(tmp_path / "pack")


def test_every_op_has_a_stored_form_that_a_sample_pins():
    assert set(forms.NAMES) == {*typing.get_args(ops.Op), ops.Head} - {ops.Turn}  # made after load
    values = sample().plan.nested_values + sample_head().plan.values
    assert {type(each.op) for each in values} == set(forms.NAMES)


def test_it_is_plain_safetensors():
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        assert file.metadata() == {"dunnock_format": "1", "written_by": "0.1.0"}
        assert file.get_tensor("manifest").tobytes().startswith(b'{"kind":"model"')


def test_only_packs_are_recognised(tmp_path, tiny_folder):
    (tmp_path / "empty").touch()
    others = [tmp_path, tmp_path / "empty", tmp_path / "absent", tiny_folder / "model.safetensors"]
    assert is_stored(VERSION_1)
    for path in others:
        assert not is_stored(path)
        with pytest.raises(DunnockError, match=path.name):
            open_stored(path)


@pytest.mark.parametrize("columns", [1, 5, 64, 333])
def test_ternary_weights_take_a_fifth_of_a_byte(tmp_path, columns):
    matrix = ternary(400, columns)
    logits = plan.Value(ops.Linear(matrix), (plan.constant(np.ones(columns)),), (400,))
    save(tmp_path / "pack", Stored(plan.Plan({"logits": logits}), 1, {}))
    stored = open_stored(tmp_path / "pack").plan.outputs["logits"].op.matrix
    assert np.array_equal(stored.read(3, 398), matrix.read(3, 398))
    assert (tmp_path / "pack").stat().st_size < 400 * (columns // 5 + 1) + 4 * columns + 1000


class Zeros:
    shape, dtype = (20_000, 500), np.dtype(np.float32)

    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def __getitem__(self, rows):
        if self.fails_at is not None and rows.stop > self.fails_at:
            raise KeyboardInterrupt
        return np.zeros((rows.stop - rows.start, 500), np.float32)


def test_neither_writing_nor_opening_holds_the_weights(tmp_path):
    tracemalloc.start()
    try:
        save(tmp_path / "pack", of_matrix(plan.Floats((Zeros(),))))
        open_stored(tmp_path / "pack")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "pack").stat().st_size / 3


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    save(tmp_path / "pack", sample())
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path / "pack", of_matrix(plan.Floats((Zeros(fails_at=5000),))))
    with pytest.raises(DunnockError, match=r"setting <object .* cannot be stored"):
        save(tmp_path / "pack", dataclasses.replace(sample(), facts={"odd": object()}))
    with pytest.raises(DunnockError, match=r"Cannot write .*: No such file"):
        save(tmp_path / "absent" / "pack", sample())
    assert os.listdir(tmp_path) == ["pack"]
    assert_is_the_sample(open_stored(tmp_path / "pack"))


def test_an_open_file_outlives_its_replacement_but_not_a_change(tmp_path):
    path = tmp_path / "pack"
    save(path, sample())
    first = open_stored(path)
    save(path, first)
    second = open_stored(path)
    assert_is_the_sample(first)
    assert_is_the_sample(second)
    path.write_bytes(b"something else")
    with pytest.raises(DunnockError, match="changed while it was being read"):
        spelled_out(second.plan)
