"""Tokenizer files that would cost vast time or memory, or make their library panic."""

import json
import pickle

import pytest
import tokenizers
from tokenizers import decoders, models, processors

from dunnock import DunnockError
from dunnock.text import read_tokenizer

BYTES = {bytes([byte]): byte for byte in range(256)}
DOUBLINGS = [(97, 97), *((token, token) for token in range(256, 320))]


def ranks(pattern=".", **specials):
    return pickle.dumps({"pat_str": pattern, "mergeable_ranks": BYTES, "special_tokens": specials})


def library(last=1, **parts):
    content = json.loads(tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a")).to_str())
    content["model"]["vocab"][" "] = last
    return json.dumps(content | parts).encode()


def state(part, **changes):
    return json.loads(part.__getstate__()) | changes


UNDEFINED_MARK = state(
    processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)]), special_tokens={}
)
FILES = {
    "a far special": ("t.pkl", ranks(end=2**31), "limit is 2,097,152 tokens"),
    "a far entry": ("t.json", library(2**31), "limit is 2,097,152 tokens"),
    "doubling merges": ("t.pkl", pickle.dumps({"merges": DOUBLINGS}), "4,096 bytes"),
    "doubling lines": (
        "t.model",
        b"minbpe v1\n\n0\n" + b"".join(b"%d %d\n" % pair for pair in DOUBLINGS),
        "4,096 bytes",
    ),
    "an empty match": ("t.pkl", ranks("x*"), "not a sound"),
    "an undefined mark": ("t.json", library(post_processor=UNDEFINED_MARK), "not a sound"),
    "a long strip": ("t.json", library(decoder=state(decoders.Strip(" ", 0, 9))), "not a sound"),
}


def use(path):
    tokenizer = read_tokenizer(path)
    tokenizer.recipe()
    tokenizer.decode([*tokenizer.encode("a"), 1])


@pytest.mark.parametrize("case", FILES)
def test_refusals(tmp_path, case):
    name, content, cause = FILES[case]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DunnockError, match=cause):
        use(tmp_path / name)


@pytest.mark.parametrize("added", [{"<a>": -1}, {"<a>": float("inf")}, {"\ud800": 3}])
def test_unsound_added_tokens(tmp_path, added):
    (tmp_path / "t.json").write_bytes(library())
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    with pytest.raises(DunnockError, match="are damaged"):
        read_tokenizer(tmp_path / "t.json")
