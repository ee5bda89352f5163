"""A tokenizer's folder, in the forms that transformers has saved, against transformers."""

import json

import pytest
import tokenizers
import transformers

from dunnock.text import Template, open_tokenizer
from dunnock.text.chat import chat_format

TEXT = "It's 2024, cafe\u0301 and THE BIRD'S hedge.\n\n<tool> sings"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ cls_token }} \n{{ m.content }} {{ eos_token }}\n"
    "<turn> {% endfor %}"
)
MESSAGES = [{"role": "user", "content": TEXT}] * 2


@pytest.fixture
def library():
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator([TEXT] * 5, 300, show_progress=False)
    return library


def save(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_agrees(folder):
    ours, theirs = open_tokenizer(folder, 0), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.added_before + ours.encode(TEXT) + ours.added_after == theirs.encode(TEXT)
    assert (ours.size, ours.end_token) == (len(theirs), theirs.eos_token_id)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert chat_format(ours, []).encode(MESSAGES) == expected
    return ours


def test_roles_that_only_the_map_of_special_tokens_gives(tmp_path, library):
    library.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", lstrip=True)])
    library.add_special_tokens([tokenizers.AddedToken("<cls>", rstrip=True)])
    library.save(str(tmp_path / "tokenizer.json"))
    save(
        tmp_path,
        tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE},
        special_tokens_map={"bos_token": "<s>", "eos_token": "</s>", "cls_token": "<cls>"},
    )
    assert (ours := assert_agrees(tmp_path)).end_token == library.token_to_id("</s>")
    for template in ("<s> <cls> \n{prompt} </s> ", "<cls>{prompt}</s>", "<s>{prompt}<cls>"):
        expected = library.encode(template.format(prompt=" a bird ")).ids
        assert Template(template, ours, ours.size).encode(" a bird ") == expected


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("PreTrainedTokenizerFast", {}),
        ("GPT2Tokenizer", {"add_bos_token": True, "add_prefix_space": True}),
        ("Qwen2Tokenizer", {}),
    ],
)
def test_tokens_that_only_the_config_adds(tmp_path, library, kind, settings):
    if kind == "PreTrainedTokenizerFast":
        library.save(str(tmp_path / "tokenizer.json"))
    else:
        library.save_model(str(tmp_path))
    names = enumerate(["<|endoftext|>", "<tool>!", "<turn>"], library.get_vocab_size())
    added = {n: {"content": name, "special": name != "<tool>!"} for n, name in names}
    config = {"tokenizer_class": kind, "added_tokens_decoder": added, "chat_template": TEMPLATE}
    roles = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    save(tmp_path, tokenizer_config=config | roles | settings)
    ours = assert_agrees(tmp_path)
    assert (list(ours.specials), len(ours.encode("<tool>!"))) == (["<|endoftext|>", "<turn>"], 1)


def test_another_tokenizers_config_adds_nothing(tmp_path, library):
    library.save(str(tmp_path / "small_tokenizer.json"))
    save(tmp_path, added_tokens={"<pad>": 50257}, tokenizer_config={"eos_token": "</s>"})
    ours = open_tokenizer(tmp_path / "small_tokenizer.json", 0)
    assert (ours.size, ours.specials, ours.end_token) == (library.get_vocab_size(), {}, None)


@pytest.mark.parametrize("ids", [(1, 2, 3), (0, 1, 9)])
def test_ids_with_a_gap(ids):
    words = tokenizers.models.WordLevel(dict(zip("abc", ids, strict=True)), "a")
    ours = open_tokenizer(tokenizers.Tokenizer(words), 0)
    assert (ours.size, ours.decode(ours.encode("c"))) == (ids[-1] + 1, "c")
