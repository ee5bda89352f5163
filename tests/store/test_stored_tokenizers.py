"""Each kind of tokenizer comes back from a file as it went in."""

import dataclasses
import io
import json
import struct

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers

from dunnock import DunnockError
from dunnock.store import can_store, open_stored, save
from dunnock.text import open_tokenizer, read_tokenizer
from dunnock.text.chat import chat_format
from dunnock.text.recipes import BUILDERS
from dunnock.text.two_sided import TwoSided
from support.stored import sample

CORPUS = ["the dunnock is a small bird that sings in the hedge, and it's often there at dawn."] * 5
TEXTS = ["the bird sings", " The  café, 鳥\n", "<s>", "a<|end|>", ""]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
ALPHABET = sorted(set(CORPUS[0]))


@pytest.fixture(scope="module")
def pieces():
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=content,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())


@pytest.fixture(scope="module")
def bpe():
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(CORPUS, 300, special_tokens=["<s>", "</s>"], show_progress=False)
    library.add_tokens(["The"])
    return tokenizers.Tokenizer.from_str(library.to_str())


@pytest.fixture(scope="module")
def ranks():
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b"in"]
    return tiktoken.Encoding(
        "own",
        pat_str=r" ?\w+|\W",
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={"<|end|>": 260},
    )


@pytest.fixture
def of_kind(tmp_path, pieces, bpe, ranks):
    def from_file(name, content):
        (tmp_path / name).write_bytes(content)
        return read_tokenizer(tmp_path / name)

    config = {
        "eos_token": "<|end|>",
        "add_eos_token": True,
        "added_tokens_decoder": {"300": {"content": "<|end|>", "special": True}},
        "chat_template": TEMPLATE,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    texts = [pieces.IdToPiece(n).replace("\u2581", " ").encode() for n in range(300)]
    scored = [struct.pack("<fI", -n, len(text)) + text for n, text in enumerate(texts)]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    return {
        "bytes": lambda: open_tokenizer("bytes", 0),
        "huggingface": lambda: open_tokenizer(wrapped, 0),
        "sentencepiece": lambda: from_file("own.model", pieces.serialized_model_proto()),
        "tiktoken": lambda: open_tokenizer(ranks, 0),
        "llama2c": lambda: from_file("own.bin", b"\0" * 4 + b"".join(scored)),
        "characters": lambda: from_file("own.json", json.dumps(["<s>", *ALPHABET]).encode()),
        "words": lambda: from_file("own.json", b'{"<unk>": 1, "the": 2, "bird": 4}'),
        "two_sided": lambda: TwoSided(open_tokenizer(bpe, 0)),
    }


def reopened(tokenizer, tmp_path):
    save(tmp_path / "pack", dataclasses.replace(sample(), tokenizer=tokenizer))
    return open_stored(tmp_path / "pack").tokenizer


def behaviour(tokenizer):
    def outcome(function, argument):
        try:
            return function(argument)
        except DunnockError:
            return "refused"

    every, chat = list(range(tokenizer.size)), chat_format(tokenizer, [])
    names = ("specials", "added_before", "added_after", "start_token", "end_token", "token_names")
    return [
        [getattr(tokenizer, name) for name in names],
        [outcome(use, text) for use in (tokenizer.encode, tokenizer.token_id) for text in TEXTS],
        (tokenizer.decode(every), tokenizer.stream([1]).push(every)),
        outcome(chat.encode, [{"role": "user", "content": "the bird"}]),
    ]


@pytest.mark.parametrize("kind", [*BUILDERS, "two_sided"])
def test_each_kind(of_kind, tmp_path, kind):
    tokenizer = of_kind[kind]()
    again = reopened(tokenizer, tmp_path)
    assert can_store(tokenizer)
    assert type(again) is type(tokenizer)
    assert behaviour(again) == behaviour(tokenizer)


class Wrapper:
    def __init__(self, library, size, change=str):
        self.library, self.vocab_size, self.change = library, size, change

    def encode(self, text):
        ids = self.library.encode(self.change(text))
        return getattr(ids, "ids", ids)

    def decode(self, ids):
        return self.library.decode(ids)


class Table:
    vocab_size = len(ALPHABET) + 1

    def __init__(self, unknown=None):
        self.unknown = unknown

    def encode(self, text):
        if self.unknown is None:
            return [ALPHABET.index(character) for character in text]
        return [ALPHABET.index(c) if c in ALPHABET else self.unknown for c in text]

    def decode(self, ids):
        return "".join([*ALPHABET, "<?>"][token] for token in ids)


def test_a_users_object_is_stored_as_the_kind_that_it_behaves_as(tmp_path, pieces, bpe, ranks):
    wrappers = [Wrapper(pieces, 300), Wrapper(bpe, bpe.get_vocab_size()), Wrapper(ranks, 261)]
    for own in (*wrappers, pieces, ranks, Table(unknown=len(ALPHABET)), Table()):
        again = reopened(open_tokenizer(own, 0), tmp_path)
        text = "a hedge, it's there" + ("" if vars(own) == {"unknown": None} else " Über")
        assert again.encode(text) == (ids := own.encode(text))
        assert again.decode(ids) == own.decode(ids)


def test_an_object_that_tells_no_size_has_the_tokens_that_it_can_decode(tmp_path, ranks):
    tokenizer = open_tokenizer(Wrapper(ranks, None), 320)
    assert tokenizer.size == reopened(tokenizer, tmp_path).size == 261


@pytest.mark.parametrize("change", [str.lower, str.strip, lambda text: text.replace("  ", " ")])
def test_one_that_does_more_is_refused(tmp_path, ranks, change):
    for own in (Wrapper(ranks, 261, change), Wrapper(Table(), Table.vocab_size, change)):
        tokenizer = open_tokenizer(own, 0)
        assert not can_store(tokenizer)
        with pytest.raises(DunnockError, match=r"Wrapper object.*--tokenizer"):
            reopened(tokenizer, tmp_path)
    assert not list(tmp_path.iterdir())
