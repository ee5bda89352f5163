"""Tokenizers that lie anywhere in a project, and BPEs in a project's own format."""

import json
import pickle

import pytest

from dunnock import DunnockError
from dunnock.loading.tokenizers import ANY_PROJECT, choose_tokenizer

LETTERS = json.dumps({letter: token for token, letter in enumerate("abcdefg")}).encode()
PAIRS = [(104, 105), (32, 256)]
PIECES = [*(bytes([n]) for n in range(256)), b"hi", b" hi", b"<|end|>"]


@pytest.fixture
def found(tmp_path, monkeypatch):
    (root := tmp_path / "a/b/c/project").mkdir(parents=True)
    (root / "README.md").touch()
    monkeypatch.chdir(root.parent)

    def search(name, content, rows):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
        return choose_tokenizer(None, root / "out/m.pt", rows, ANY_PROJECT, {}, root / "src/net")

    return search


@pytest.mark.parametrize("name", ["src/net/vocab.json", "prepare/v2/char.tokenizer.json"])
def test_beside_the_code_or_elsewhere(found, name):
    tokenizer, notes = found(name, LETTERS, 7)
    assert tokenizer.encode("bad") == [1, 0, 3]
    assert name in notes[0]


def test_a_fixture_is_not_the_models(found):
    with pytest.raises(DunnockError, match="no tokenizer was found"):
        found("tests/fixtures/vocab.json", LETTERS, 7)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(
            {"merges": PAIRS, "pattern": r" ?\S+", "special_tokens": {"<|end|>": 258}}
        ).encode(),
        pickle.dumps(
            {"merges": {PAIRS[1]: 257, PAIRS[0]: 256}, "special_tokens": {"<|end|>": 258}}
        ),
        pickle.dumps(
            {
                "merge_list": [(b"h", b"i"), (b" ", b"hi")],
                "vocab": dict(enumerate(PIECES)),
                "special_tokens": [b"<|end|>"],
            }
        ),
    ],
    ids=["pairs of ids", "a dict of pairs", "pairs of bytes"],
)
def test_a_home_made_bpe(found, content):
    tokenizer, notes = found("data/tokenizer", content, 259)
    assert tokenizer.encode("hi hi!") == [256, 257, 33]
    assert tokenizer.size == 259
    assert ("records no pattern" in " ".join(notes)) == (b"pattern" not in content)


@pytest.mark.parametrize(
    "content", [{"trie": [[1.5]]}, {"merges": PAIRS, "special_tokens": {"<pad>": 0}}]
)
def test_an_unknown_format_is_named_with_an_adapter(found, content):
    with pytest.raises(DunnockError, match=r"(?s)code can read \S*my_tok.json.*def load"):
        found("prepare/my_tok.json", json.dumps(content).encode(), 258)


def test_another_projects_tokenizer_does_not_rule_out_bytes(tmp_path):
    (other := tmp_path / "my_tokenizer").mkdir()
    (other / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "c": 2}))
    (folder := tmp_path / "project/out").mkdir(parents=True)
    tokenizer, _ = choose_tokenizer(None, folder / "net.pt", 256, ANY_PROJECT)
    assert tokenizer.encode("a") == [97]
