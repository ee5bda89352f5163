"""The forms in which home projects save their tokenizers, and where they are found."""

import json
import pickle
import re
import types

import pytest
import tokenizers
import torch

from dunnock import DunnockError
from dunnock.loading.tokenizers import ANY_PROJECT, choose_tokenizer, tokenizer_size_near
from dunnock.text import open_tokenizer, read_tokenizer

CHARACTERS = "zyx \n0123456789éabc"
STOI = {character: token for token, character in enumerate(CHARACTERS)}
ITOS = dict(enumerate(CHARACTERS))
CORPUS = ["the dunnock is a small bird that sings in the hedge, and it's often there at dawn."] * 5


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":  # as a Windows editor saves it
        text = json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    elif path.suffix == ".pt":
        torch.save(content, path)
    else:
        path.write_bytes(pickle.dumps(content))
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Deep enough that the search meets no other test's files."""
    (root := tmp_path / "a/b/mon projet é").mkdir(parents=True)
    monkeypatch.chdir(root)
    return root


def found(project, rows, **extras):
    return choose_tokenizer(None, project / "out/model.pt", rows, ANY_PROJECT, extras)


@pytest.mark.parametrize("suffix", [".json", ".pkl", ".pt"])
@pytest.mark.parametrize(
    "content",
    [
        STOI,
        ITOS,
        list(CHARACTERS),
        (STOI, ITOS),
        {"vocab_size": 19, "stoi": STOI},
        {"idx2char": ITOS},
        {"char_to_ix": STOI},
        {"intToChar": list(CHARACTERS)},
        {"chars": CHARACTERS},
        {"special_tokens": ["<a>", "<b>"], "tokenizer": {"type": "char", "token2id": STOI}},
        {"chars": sorted(CHARACTERS), "c2i": STOI},  # recorded ids beat an order
    ],
)
def test_a_table_of_characters_in_any_form(tmp_path, suffix, content):
    tokenizer = read_tokenizer(write(tmp_path / f"saved{suffix}", content))
    assert tokenizer.encode("zé 1\n") == [0, 15, 3, 6, 4]
    assert tokenizer.decode(range(tokenizer.size)) == CHARACTERS


def test_a_pickled_object_with_a_table(tmp_path):
    own = types.SimpleNamespace(_char2idx={"<pad>": 0, "UNK": 1, "a": 2, "b": 3})
    tokenizer = read_tokenizer(write(tmp_path / "tokenizer.pkl", own))
    assert (tokenizer.encode("ab?"), tokenizer.specials) == ([2, 3, 1], {"<pad>": 0, "UNK": 1})


def test_words_say_how_they_are_split(project, caplog):
    words = ["<unk>", "vocab", "the", "bird", "don't", ",", "u.s.", "words"]
    write(project / "out/word2idx.json", {word: token for token, word in enumerate(words)})
    tokenizer, assumptions = found(project, 8)
    assert "lower case" in assumptions[1]
    assert tokenizer.encode("The U.S. bird,\ndon't, sings") == [2, 6, 3, 5, 4, 5, 0]
    assert "does not know 'sings'" in caplog.text
    assert tokenizer.decode([2, 3]) == "the bird"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_vocab_txt_is_a_list_or_a_text(tmp_path, ending):
    def read(lines, rows):
        (tmp_path / "vocab.txt").write_bytes("".join(n + ending for n in lines).encode("utf-8-sig"))
        return read_tokenizer(tmp_path / "vocab.txt", rows)

    assert read(["<pad>", "b", "sings", "a"], 4).encode("a sings") == [3, 2]
    untidy = read(["b ", "sings\t", "a", " ", ""], 0)
    assert (untidy.size, untidy.encode("a sings b")) == (3, [2, 1, 0])
    assert read(["b", " ", "a"], 3).encode("a b") == [2, 1, 0]
    assert read(["b", ending, "a"], 3).encode("\nab") == [0, 1, 2]
    with pytest.raises(DunnockError, match="the line 'the 120'"):
        read(["the 120", "bird 7"], 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": 0, "b": 1, "c": 1}, "id 1 to both 'b' and 'c'"),
        (["Ġthe", "ing", "a"], "parts of words, such as 'Ġthe'"),
        (["the</w>", "ing", "a"], "parts of words"),
        ({"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}, "own kind.*--code"),
        ({"vocab": {0: b"a", 1: b"b"}, "merges": {(0, 1): 2}}, "own kind.*--code"),
        ({"n_layer": 12, "n_embd": 768}, "holds neither"),
        (None, "holds neither"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(DunnockError, match=message):
        read_tokenizer(write(tmp_path / "vocab.pkl", content))


@pytest.mark.parametrize("prefix", ["", "tiny-"])
@pytest.mark.parametrize("kind", ["ByteLevelBPE", "CharBPE", "SentencePieceBPE"])
def test_a_vocabulary_with_its_merges(project, kind, prefix):
    library = getattr(tokenizers, f"{kind}Tokenizer")()
    library.train_from_iterator(CORPUS, 300, special_tokens=["<unk>", "<s>"], show_progress=False)
    (folder := project / "tokenizer").mkdir()
    library.save_model(str(folder), prefix[:-1] or None)
    merges = folder / f"{prefix}merges.txt"
    merges.write_bytes(merges.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    searched, assumptions = found(project, library.get_vocab_size())
    assert "its merges are taken to be" in assumptions[1]
    text = "it's the hedge that sings, at dawn"
    for tokenizer in (searched, open_tokenizer(merges, 0), open_tokenizer(folder, 0)):
        assert tokenizer.encode(text) == (ids := library.encode(text).ids)
        assert tokenizer.decode(ids) == library.decode(ids)
        assert tokenizer.specials == {"<unk>": 0, "<s>": 1}


@pytest.mark.parametrize(
    ("pattern", "ids"), [("", [258, 98, 195, 169]), (r" ?\p{L}++|\s", [257, 32, 98, 195, 169])]
)
def test_minbpe(tmp_path, pattern, ids):
    lines = ["minbpe v1", pattern, "1", "<|end|> 260", "97 97", "256 98", "257 32", ""]
    (tmp_path / "own.model").write_text("\n".join(lines))
    tokenizer = read_tokenizer(tmp_path / "own.model")
    assert (tokenizer.encode("aab bé"), tokenizer.decode([*ids, 260])) == (ids, "aab bé<|end|>")
    assert (tokenizer.size, tokenizer.specials) == (261, {"<|end|>": 260})


@pytest.mark.parametrize(
    "place",
    [
        "out/char_tokenizer.json",
        "out/Vocab.pkl",
        "out/tokenizer/tokenizer_v2.json",
        "stoi.json",
        "data/char_to_idx.pkl",
        "data/shakespeare/meta.pkl",
        "my_tokenizer/mappings.json",
    ],
)
def test_a_table_is_found_nearby_and_said_aloud(project, place):
    write(project / "out/config.json", {"n_layer": 2, "vocab_size": 19})
    write(project / "out/a_vocab.json", ["too", "few"])
    (project / "out/another.model").write_bytes(b"not a tokenizer")
    path = write(project / place, {"stoi": STOI})
    tokenizer, assumptions = found(project, 19)
    assert (tokenizer.source, tokenizer.encode("x")) == (str(path), [2])
    assert assumptions == [f"The tokenizer is taken from {path}, which fits the model."]


def test_another_projects_files_are_left_alone(project):
    write(project.parent / "tokenizer-trials/tokenizer.json", STOI)
    with pytest.raises(DunnockError, match="no tokenizer was found"):
        found(project, 19)


def test_the_checkpoints_own_table_comes_first(project):
    write(project / "out/vocab.json", sorted(CHARACTERS))
    tokenizer, assumptions = found(project, 20, step=3, config={"itos": ITOS, "n_head": 2})
    assert (tokenizer.encode("z"), len(assumptions)) == ([0], 1)
    library = tokenizers.Tokenizer(tokenizers.models.BPE(STOI, []))
    assert found(project, 19, tokenizer_json=library.to_str())[0].encode("y") == [1]


def test_a_list_must_fit_exactly(project):
    """With a row to spare, its ids may as well start from 1."""
    assert "in order, from 0" in found(project, 19, chars=list(CHARACTERS))[1][0]
    with pytest.raises(DunnockError, match=r"20 tokens.*model\.pt has 19"):
        found(project, 20, chars=list(CHARACTERS))


def test_bytes_and_gpt2_are_assumed_aloud_unless_a_file_says_otherwise(project, gpt2_folder):
    (project / "input.txt").write_text("The training text.")
    for rows, name, ids in [(256, "bytes", [195, 169]), (50304, "GPT-2's", [2634])]:
        tokenizer, assumptions = found(project, rows)
        assert tokenizer.encode("é") == ids
        assert re.match(f"The tokenizer is taken to be .*{name}", assumptions[0])
    write(project / "out/vocab.json", ["Ġthe", "ing"])
    for rows in (256, 50304):
        with pytest.raises(DunnockError, match=r"parts of words.*--tokenizer"):
            found(project, rows)


def test_the_size_of_a_tokenizer_before_the_model_is_known(project):
    checkpoint = project / "out/model.pt"
    assert tokenizer_size_near(None, checkpoint) is None
    write(project / "out/tokenizer.json", STOI)
    assert tokenizer_size_near(None, checkpoint) == 19
    assert tokenizer_size_near("bytes", checkpoint) == 256
