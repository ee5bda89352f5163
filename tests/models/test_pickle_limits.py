"""Small pickles that would take vast time or memory, or crash Python's own reader."""

import collections
import functools
import io
import pickle
import zipfile

import numpy as np
import pytest
import torch

from dunnock import DunnockError
from dunnock.checkpoints import pickle_limits
from dunnock.checkpoints.pytorch import read_pickled
from dunnock.checkpoints.weight_file import WeightFile
from support.pickled import Call


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file.pkl").write_bytes(content)
        return read_pickled(WeightFile(tmp_path / "file.pkl"))

    return read


def as_key(opcodes):
    return b"\x80\2}N" + opcodes + b"Ns."


def chain(step, count):
    """Each link comes after the one that it holds, so that no reader has to recurse."""
    links = [[]]
    for _ in range(count):
        links.append(step(links[-1]))
    return pickle.dumps(links)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"\x80\2Nr\xff\xff\xff\x7f.", "memo", id="memo"),
        pytest.param(b"\x80\2Np2000000000\n.", "memo", id="memo as text"),
        pytest.param(b"\x80\5\x96" + (2**40).to_bytes(8, "little"), "cut short", id="length"),
        pytest.param(as_key(b"\x85" * 10**6), "tuples nest", id="deep key"),
        pytest.param(as_key(b"2\x86" * 60), "tuples nest", id="doubled key"),
        pytest.param(as_key(b"q\0h\0\x86" * 60), "tuples nest", id="doubled by memo"),
        pytest.param(chain(lambda x: [x, x], 60), "items", id="doubled list"),
        pytest.param(chain(lambda x: {"a": x}, 2000), "levels", id="deep dict"),
        pytest.param(pickle.dumps(10**5000), "opcode", id="long number"),
    ],
)
def test_refusals(read, content, cause):
    with pytest.raises(DunnockError, match=cause):
        read(content)


def test_a_tuple_that_a_call_gives_is_hashed_at_once(read):
    doubled = functools.reduce(lambda x, _: Call(tuple, [x, x]), range(60), 0)
    assert len(read(as_key(pickle.dumps(doubled, 2)[2:-1]).replace(b"}N", b"}", 1))) == 1


def test_an_empty_array_has_no_rows(read):
    assert read(pickle.dumps(np.zeros((2**40, 0), np.int8))) == []


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gets_through_in_pieces(monkeypatch, protocol):
    monkeypatch.setattr(pickle_limits, "_FIRST_READ", 3)
    looped = ([],)
    looped[0].append(looped)
    shared = ["é" * 300, b"\n" * 70_000, bytearray(3), -(2**70), 1.5, True, {2}, frozenset([(3,)])]
    content = [shared, collections.OrderedDict({(1, (2, 3, 4, 5)): shared}), *map(str, range(300))]
    stream = io.BytesIO(pickle.dumps((content, content[-1], looped), protocol) + b"the rest")
    assert pickle.loads(pickle_limits.next_pickle(stream))[:2] == (content, "299")
    assert stream.read() == b"the rest"


def test_a_vastly_expanded_tensor_is_refused_only_if_it_is_read(read):
    torch.save(torch.ones(1, 8).expand(2**28, 8), saved := io.BytesIO())
    tensor = read(saved.getvalue())
    with pytest.raises(DunnockError, match="stretches 8 stored numbers"):
        tensor[:1]


def test_a_pickle_that_unpacks_to_far_more_is_not_unpacked(read, monkeypatch):
    monkeypatch.setattr("dunnock.checkpoints.pytorch._FREE_UNPACKED", 1000)
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickle.dumps(bytes(10**5)))
    with pytest.raises(DunnockError, match="unpacks to"):
        read(saved.getvalue())
