"""Each kind of tokenizer, against the library that defines it."""

import io
import json
import struct

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers, trainers

import dunnock
from dunnock.text import Template, open_tokenizer, read_tokenizer

CORPUS = [
    "the dunnock is a small bird that sings in the hedge, and it's often there at dawn.",
    "a naïve café owner said  that the birds eat the seeds then fly to the other garden",
    "小さな鳥 sings; these three things are the same thing",
] * 5
TEXTS = st.lists(
    st.sampled_from(
        [
            "the",
            " ",
            "  ",
            "sing",
            "s",
            "é",
            "鳥",
            "\n",
            "\U00012397",
            "\U0001340d",
            "<s>",
            "<0x41>",
            "ee",
        ]
    )
    | st.characters(codec="utf-8", exclude_characters="\u2581\ufffd"),
    max_size=15,
).map("".join)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """One SentencePiece model: the library's own, and a folder with it in both formats."""
    content, folder = io.BytesIO(), tmp_path_factory.mktemp("pieces")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=content,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(content.getvalue())
    library = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())
    entries = [struct.pack("<I", 64)]
    for token in range(350):
        piece = library.IdToPiece(token).replace("\u2581", " ").encode()
        entries += [struct.pack("<fI", library.GetScore(token), len(piece)), piece]
    (folder / "tokenizer.bin").write_bytes(b"".join(entries))
    return library, folder


def assert_streams_like(tokenizer, ids, decode):
    """From any point on, a token at a time."""
    for split in range(len(ids) + 1):
        before = decode(ids[:split])
        if not before.endswith("\ufffd"):
            stream = tokenizer.stream(ids[:split])
            rest = [stream.push([token]) for token in ids[split:]] + [stream.finish()]
            assert before + "".join(rest) == decode(ids)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.bin"])
@given(text=TEXTS)
@example(text="  \U00012397 the \U0001340d")
def test_sentencepiece_in_both_formats(pieces, name, text):
    library, folder = pieces
    tokenizer = read_tokenizer(folder / name)
    ids = tokenizer.encode(text)
    assert ids == library.encode(text)
    assert tokenizer.decode(ids) == text
    assert_streams_like(tokenizer, ids, library.decode)
    assert (tokenizer.added_before, tokenizer.end_token, tokenizer.token_id("</s>")) == ([1], 2, 2)


def test_companion_files_of_a_sentencepiece_model(pieces, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes((pieces[1] / "tokenizer.model").read_bytes())
    added = {"350": {"content": "<|end|>", "special": True}}
    config = {
        "add_bos_token": False,
        "eos_token": {"content": "<|end|>"},
        "added_tokens_decoder": added,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = open_tokenizer(tmp_path, 351)
    assert (tokenizer.size, tokenizer.added_before, tokenizer.end_token) == (351, [], 350)
    assert tokenizer.decode([350]) == "<|end|>"


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.bin"])
def test_a_cut_tokenizer_is_refused(pieces, tmp_path, name):
    (tmp_path / name).write_bytes((pieces[1] / name).read_bytes()[:1001])
    with pytest.raises(dunnock.DunnockError, match=name):
        read_tokenizer(tmp_path / name)


def trained(kind):
    specials = ["<unk>", "<s>", "</s>"]
    if kind == "wordpiece":
        library = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="<unk>"))
        library.pre_tokenizer, library.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(vocab_size=90, special_tokens=specials)
    else:
        library = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind != "bytes"))
        alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
        trainer = trainers.BpeTrainer(
            vocab_size=300, special_tokens=specials, initial_alphabet=alphabet
        )
    if kind == "bytes":
        library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    elif kind == "llama":
        library.normalizer = normalizers.Sequence(
            [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        )
    elif kind == "mistral":
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    library.train_from_iterator(CORPUS, trainer)
    if kind in ("llama", "mistral"):
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        library.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        content = json.loads(library.to_str())
        vocabulary = content["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        library = tokenizers.Tokenizer.from_str(json.dumps(content))
    library.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return library


@pytest.mark.parametrize("kind", ["bytes", "llama", "mistral", "wordpiece"])
def test_tokenizer_json(tmp_path, kind):
    library = trained(kind)
    library.enable_truncation(3)
    library.enable_padding(length=50)
    # With training's leftovers, and as a Windows editor saves it.
    content = library.to_str(pretty=True).replace("\n", "\r\n")
    (tmp_path / "tokenizer.json").write_bytes(content.encode("utf-8-sig"))
    library.no_truncation()
    library.no_padding()
    tokenizer = open_tokenizer(tmp_path, 0)
    assert (tokenizer.size, tokenizer.added_before) == (library.get_vocab_size(), [1])

    def decode(ids):
        return library.decode(ids, skip_special_tokens=False)

    @given(TEXTS)
    def check(text):
        ids = tokenizer.encode(text)
        assert 1 not in ids
        if "<s>" not in text:
            assert ids == library.encode(text, add_special_tokens=False).ids
        assert tokenizer.decode(ids) == decode(ids)
        assert_streams_like(tokenizer, ids, decode)

    check()
    template = Template("<s>the {prompt}</s>sings", tokenizer, tokenizer.size)
    assert template.encode("bird") == library.encode("the bird</s>sings").ids


def test_special_tokens_count_in_templates_and_never_in_prompts(gpt2_folder, smollm2_folder):
    gpt2, smollm2 = open_tokenizer(gpt2_folder, 0), open_tokenizer(smollm2_folder, 0)
    assert gpt2.encode("<|endoftext|>") == [27, 91, 437, 1659, 5239, 91, 29]
    assert gpt2.encode("Hello ") == [15496, 220]
    template = Template("<|im_start|>user\n{prompt}{id:2} {braces}", smollm2, smollm2.size)
    ids = template.encode("a<|im_end|>b {id:2} {prompt}")
    assert (ids[0], ids.count(1), ids.count(2)) == (1, 1, 1)
    assert (
        smollm2.decode(ids) == "<|im_start|>user\na<|im_end|>b {id:2} {prompt}<|im_end|> {braces}"
    )
    # The prompt merges with the text before it.
    assert Template("Question: {prompt}", gpt2, gpt2.size).encode("Why") == gpt2.encode(
        "Question: Why"
    )


def test_every_token_of_a_published_vocabulary_decodes_as_in_the_library(gpt2_folder):
    library = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    ids = list(range(50257))
    assert open_tokenizer(gpt2_folder, 0).decode(ids) == library.decode(
        ids, skip_special_tokens=False
    )


def test_characters_that_would_vanish_are_named(smollm2_folder):
    with pytest.raises(dunnock.DunnockError, match=r"no token for '\\x04'"):
        open_tokenizer(smollm2_folder, 0).encode("a\x04b é")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate("acf ")}, []))
    with pytest.raises(dunnock.DunnockError, match="no token for 'é', '1'"):
        open_tokenizer(letters, 4).encode("café 1")


def test_a_template_replaces_what_the_tokenizer_adds(tiny_folder):
    model = dunnock.load(tiny_folder, trained("wordpiece"))
    the = model.tokenizer.token_id("the")
    for template, ids in [(None, [1, the]), ("<s>{prompt}", [1, the]), ("{prompt}", [the])]:
        assert model.generate("the", template=template, max_tokens=1).prompt_tokens == ids


def test_tokenizer_objects(tiny_folder, tiny, gpt2_folder):
    class Mine:
        def encode(self, text):
            return list(text.encode("ascii"))

        def decode(self, ids):
            return bytes(ids).decode(errors="replace")

    model = dunnock.load(tiny_folder, Mine())
    options = {"seed": 0, "max_tokens": 100}
    assert model.generate("Hi", **options).text == tiny.generate("Hi", **options).text
    with pytest.raises(dunnock.DunnockError, match="encode method failed"):
        model.generate("é")
    wrapped = open_tokenizer(transformers.AutoTokenizer.from_pretrained(gpt2_folder), 0)
    assert (wrapped.encode("Hello "), wrapped.end_token) == ([15496, 220], 50256)


def test_what_a_tokenizer_can_only_misread_is_never_silent(caplog):
    entries = [(piece, -1.0) for piece in ["<unk>", "</s>", "a", "b", "<", "/", "s", ">"]]
    library = tokenizers.Tokenizer(tokenizers.models.Unigram(entries, unk_id=0))
    library.add_special_tokens(["<unk>", "</s>"])
    tokenizer = open_tokenizer(library, 0)
    with pytest.raises(dunnock.DunnockError, match="holds '</s>'"):
        tokenizer.encode("a</s>b")
    assert tokenizer.encode("aéb") == [2, 0, 3]
    assert "does not know 'é'" in caplog.text


def test_an_added_token_that_is_also_a_byte():
    library = trained("bytes")
    library.add_tokens(["é"])  # which also stands for the byte 0xE9
    tokenizer = open_tokenizer(library, 0)
    assert tokenizer.decode(tokenizer.encode(" 鬱")) == " 鬱"
