"""Cutting a text into pieces to encode, and its ids into windows."""

import io

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from dunnock.text.foreign import adopt
from dunnock.text.vocabulary import Words
from dunnock.tools.evaluation.encoding import in_pieces, with_specials
from dunnock.tools.evaluation.windows import windows
from support.evaluating import prose, trained_tokenizer

TEXTS = {
    "prose": prose(4000),
    "no spaces": "".join(prose(6000).split()),
    "runs": prose(500) + "e" * 5001 + " " * 4003 + "\n" * 3001 + "1234567" * 999 + prose(900),
    "special names": "</s>".join(prose(3, seed) for seed in range(900)),
}


def _sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(900).splitlines()),
        model_writer=model,
        vocab_size=45,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def _parts(text):
    return (text[start : start + 1013] for start in range(0, len(text), 1013))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "sentencepiece"])
def test_pieces_have_the_ids_of_the_whole_text(kind):
    library = _sentencepiece() if kind == "sentencepiece" else trained_tokenizer(kind)
    tokenizer = adopt(library, 1000)
    encode = with_specials(tokenizer, tokenizer._encode)
    for name, text in TEXTS.items():
        if kind != "sentencepiece":
            whole = library.encode(text, add_special_tokens=False).ids
        else:
            whole = encode(text) if name == "special names" else library.encode(text)
        texts, ids = zip(*in_pieces(_parts(text), encode), strict=True)
        assert "".join(texts) == text
        assert [token for run in ids for token in run] == whole, name
        assert max(map(len, texts)) < len(text) * (0.8 if name == "runs" else 0.4), name


def test_no_word_is_cut_for_a_vocabulary_of_words():
    words = prose(4000).replace(",", " ").replace(".", " ").split()
    entries = sorted(set(words))
    pieces = list(in_pieces(_parts(" ".join(words)), Words(dict(enumerate(entries)), "").encode))
    assert len(pieces) > 5
    assert [entries[token] for _, run in pieces for token in run] == words


@given(st.lists(st.integers(0, 30), max_size=6), st.integers(1, 20), st.integers(1, 12), st.data())
def test_every_token_is_scored_once_in_a_full_window(lengths, first, size, data):
    stride, ids = data.draw(st.integers(1, size)), iter(range(1000))
    found = list(windows([[next(ids) for _ in range(n)] for n in lengths], first, size, stride))
    total = sum(lengths)
    assert [n for each in found for n in each.ids[each.first :]] == list(range(first, total))
    for each in found:
        assert each.ids == list(range(each.ids[0], each.ids[0] + min(size + 1, total)))
        assert each.first > 0
    assert all(len(each.ids) - each.first == stride for each in found[1:-1])
