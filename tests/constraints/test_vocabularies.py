"""Constraints and healing over every kind of tokenizer, judged by the text that is streamed."""

import io
import random
import re
import struct

import pytest
import sentencepiece
import tiktoken
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from dunnock import DunnockError
from dunnock.decoding.constraints import healed
from dunnock.text import open_tokenizer
from dunnock.text.companions import Companions
from dunnock.text.foreign import adopt
from dunnock.text.llama2c import Llama2cTokenizer
from dunnock.text.sentencepiece import SentencePieceTokenizer
from dunnock.text.spelling import spellings
from dunnock.text.tokenizer import ByteTokenizer
from dunnock.text.two_sided import TwoSided
from dunnock.text.vocabulary import Characters, Words
from support.constraining import BYTES, Pieces, accepts, allowed, constraint, walk

SENTENCE = "the bird sings in the hedge and a café sells the seeds to these birds"
WORDS = sorted(set(SENTENCE.split()))


def trained(model, trainer, pre_tokenizer, decoder, **settings):
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer, library.decoder = pre_tokenizer, decoder
    settings |= {"special_tokens": ["<unk>", "<s>"], "show_progress": False}
    library.train_from_iterator([SENTENCE], trainer(**settings))
    return adopt(library, 0)


class OwnWords:
    def encode(self, text):
        return [WORDS.index(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(WORDS[token] for token in ids)


class OwnBytes:
    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


@pytest.fixture(scope="module")
def kinds():
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([SENTENCE] * 5),
        model_writer=content,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    library = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())
    pieces = [library.IdToPiece(n).replace("\u2581", " ").encode() for n in range(300)]
    entries = [struct.pack("<fI", library.GetScore(n), len(p)) + p for n, p in enumerate(pieces)]
    ranks = {piece: n for n, piece in enumerate([*BYTES, b"th", b"the", b" b", b"f\xc3"])}
    byte_level = trained(
        models.BPE(),
        trainers.BpeTrainer,
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    spaces = pre_tokenizers.Whitespace()
    return {
        "byte-level": byte_level,
        "sentencepiece": SentencePieceTokenizer(content.getvalue(), "model", Companions()),
        "llama2.c": Llama2cTokenizer(struct.pack("<I", 64) + b"".join(entries), "bin"),
        "metaspace": trained(
            models.BPE(), trainers.BpeTrainer, pre_tokenizers.Metaspace(), decoders.Metaspace()
        ),
        "bytes": ByteTokenizer(),
        "characters": Characters(dict(enumerate(sorted(set(SENTENCE)))), "characters"),
        "words": Words(dict(enumerate(["<s>", *WORDS])), "words"),
        "tiktoken": adopt(
            tiktoken.Encoding(
                "own", pat_str=r" ?\S+|\s", mergeable_ranks=ranks, special_tokens={"<s>": 265}
            ),
            0,
        ),
        "two-sided": TwoSided(byte_level),
        "wordpiece": trained(
            models.WordPiece(unk_token="<unk>"),
            trainers.WordPieceTrainer,
            spaces,
            decoders.WordPiece(),
        ),
        "word ends": trained(
            models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
            trainers.BpeTrainer,
            spaces,
            decoders.BPEDecoder(),
            end_of_word_suffix="</w>",
        ),
        "own words": adopt(OwnWords(), len(WORDS)),
        "own bytes": adopt(OwnBytes(), 256),
    }


KINDS = ["byte-level", "sentencepiece", "llama2.c", "metaspace", "bytes", "characters", "words"]
KINDS += ["tiktoken", "two-sided", "wordpiece", "word ends", "own words", "own bytes"]


def streamed(tokenizer, prompt, tokens):
    stream = tokenizer.stream(prompt)
    return stream.push(tokens) + stream.finish()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "option",
    [
        {"regex": " (the|a) (bird|café)( sings)?"},
        {"grammar": 'root ::= " the" root " sings" | " a" (" bird" | " café")'},
    ],
    ids=["regex", "grammar"],
)
def test_the_streamed_text_is_what_is_constrained(kinds, kind, option):
    tokenizer, generator = kinds[kind], random.Random(0)
    pattern = option.get("regex", "( the)* a (bird|café)( sings)*")
    prompt = tokenizer.encode("in the hedge")
    start = constraint(tokenizer, prompt, stops=set(), **option)
    walks = [walk(start, generator) for _ in range(12)]
    assert not {token for tokens in walks for token in tokens} & {*tokenizer.specials.values()}
    texts = {streamed(tokenizer, prompt, tokens) for tokens in walks}
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    assert any("café" in text for text in texts)


@pytest.mark.parametrize("kind", ["sentencepiece", "llama2.c", "metaspace", "words"])
def test_the_dummy_space_is_no_part_of_the_text(kinds, kind):
    tokenizer = kinds[kind]
    opening, (the,) = [tokenizer.specials["<s>"]], tokenizer.encode("the")
    start = constraint(tokenizer, opening, regex="the bird")
    assert allowed(start) == {
        token
        for token in set(range(tokenizer.size)) - {*tokenizer.specials.values()}
        if "the bird".startswith(streamed(tokenizer, opening, [token]))
    }
    assert accepts(start, tokenizer.encode("the bird"))
    assert the not in allowed(constraint(tokenizer, opening, regex=" the|a"))
    assert the in allowed(constraint(tokenizer, [*opening, the], regex=" the|a"))


def test_spellings_are_cached_and_leave_out_what_is_not_text(kinds):
    tokenizer = kinds["two-sided"]
    assert spellings(tokenizer) is spellings(tokenizer)
    assert spellings(tokenizer) == [b""] * 3 + BYTES + [b""] * tokenizer.english.size


def test_a_decoder_that_rewrites_its_text_is_caught():
    class Shouting(OwnWords):
        def decode(self, ids):
            return super().decode(ids).replace("the bird", "the BIRD")

    tokenizer = adopt(Shouting(), len(WORDS))
    with pytest.raises(DunnockError, match="differently in different places"):
        walk(constraint(tokenizer, regex=" the bird"), random.Random(0))


def test_a_prompt_may_not_end_inside_a_character():
    with pytest.raises(DunnockError, match="middle of a character"):
        constraint(prompt=[0xC3], regex="a")


LETTERS = Characters(dict(enumerate('abc("nul')), "letters")


@pytest.mark.parametrize(
    "option",
    [{"json_schema": {"type": "object"}}, {"regex": r"[a-c]+\{"}, {"grammar": 'root ::= .* "{"'}],
)
def test_a_missing_character_is_named(option):
    with pytest.raises(DunnockError, match=r"letters.*cannot spell.*'\{'"):
        constraint(LETTERS, **option).allowed()


@pytest.mark.parametrize(
    "option",
    [
        {"json_schema": {"enum": ["abcd", None]}},
        {"regex": r"\([a-c]*\)|null"},
        {"grammar": 'root ::= "(" root ")" | "null"'},
    ],
)
def test_dead_ends_are_avoided(option):
    assert allowed(constraint(LETTERS, **option)) == {LETTERS.token_id("n")}


def test_a_word_table_says_that_it_needs_a_space(kinds):
    with pytest.raises(DunnockError, match=r"'bird'.*begin with a space"):
        constraint(kinds["words"], [1], regex="bird").allowed()


def test_bans_and_stop_tokens_are_not_text():
    state = constraint(regex="[a-c]+", bans=[97], stops={98})
    assert allowed(state) == {99}
    state.advance(99)
    assert allowed(state) == {98, 99}
    with pytest.raises(DunnockError, match=r"'a'\. Ban or stop on fewer"):
        constraint(regex="a", bans=[97]).allowed()


def test_a_trailing_space_is_healed(gpt2_folder):
    tokenizer = open_tokenizer(gpt2_folder, 50257)
    prompt, state = healed([15496, 220], None, tokenizer, 50257)
    assert prompt == [15496]
    assert allowed(state) == {n for n in range(50257) if tokenizer.piece(n).startswith(b" ")}
    assert not state.is_complete
    state.advance(995)
    assert (state.allowed(), state.is_complete, state.is_finished) == (None, True, False)


def test_what_is_not_healed():
    tokenizer = Pieces(["a", "b"])
    for prompt in ([0], [0, 2], [0, 7], [0, 1]):
        assert healed(prompt, None, tokenizer, 3, avoided={1}) == (prompt, None)


def test_healing_may_go_in_parts_and_the_constraint_sees_only_what_is_new():
    tokenizer = Pieces([":/", ":", "/", "://", ":/x", "//", "x", "abc", "ab", "a", "bc", b"\xc3"])

    def options(state):
        return {tokenizer.pieces[token] for token in allowed(state)}

    assert options(healed([0, 7], None, tokenizer, 12)[1]) == {b"abc", b"a"}
    _, start = healed([6, 0], constraint(tokenizer, regex="/x"), tokenizer, tokenizer.size)
    assert options(start) == {b":/", b":", b"://"}
    for tokens in ([3, 6], [1, 5, 6], [1, 2, 2, 6], [0, 2, 6]):
        assert accepts(start, tokens)
    assert not accepts(start, [0, 6])


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"two-sided"}))
def test_healing_repeats_the_prompts_text(kinds, kind):
    tokenizer, generator = kinds[kind], random.Random(0)
    prompt = tokenizer.encode("in the bird")
    inner = constraint(tokenizer, prompt, stops=set(), regex="s? sings")
    rest, start = healed(prompt, inner, tokenizer, tokenizer.size)
    assert rest == prompt[:-1]
    for _ in range(10):
        assert re.fullmatch("in the birds? sings", tokenizer.decode(rest + walk(start, generator)))
