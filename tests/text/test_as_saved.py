"""Every text file of a model, as editors save it, gives what a clean one does or a clear error."""

import json

import pytest
import tokenizers
import torch

import dunnock
from dunnock.text import read_tokenizer
from support.models import save_recital
from support.originals import tiny_nanogpt

STYLES = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
}
TEMPLATE = "{% for m in messages %}\n{{ m.content + '\n' }}é\n{{ eos_token }}\n{% endfor %}\nA:\n"


def as_json(content):
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


def hugging_face(folder):
    """Writes the weights, and gives the text files."""
    config = (save_recital(folder, [5, 6, 7], 259) / "config.json").read_text()
    (folder / "model.safetensors").rename(folder / "é.safetensors")
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(["thé thé"], 258, show_progress=False)
    model = json.loads(library.to_str())["model"]
    return {
        "config.json": config + "\n",
        "generation_config.json": as_json({"stop_strings": ["é"]}),
        "model.safetensors.index.json": as_json({"weight_map": {"a": "é.safetensors"}}),
        "vocab.json": as_json(model["vocab"]),
        "merges.txt": "".join(f"{a} {b}\n" for a, b in [("#version:", "0.2"), *model["merges"]]),
        "tokenizer_config.json": as_json({"bos_token": "<é>", "add_bos_token": True}),
        "special_tokens_map.json": as_json({"eos_token": "<é>"}),
        "added_tokens.json": as_json({"<é>": 258}),
        "chat_template.jinja": TEMPLATE,
    }


def write(folder, files, style):
    for name, text in files.items():
        (folder / name).write_bytes(style(text))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mes modèles [1]").mkdir()
    return folder


@pytest.mark.parametrize("style", STYLES)
def test_a_hugging_face_folder(folder, style):
    write(folder, hugging_face(folder), STYLES[style])
    model = dunnock.load(folder)
    assert model.info.defaults == {
        "stop": ("é",),
        "template": "<é>{prompt}",
        "stop_tokens": (258,),
    }
    assert len(model.tokenizer.encode("thé")) == 2
    reply = model.chat([{"role": "user", "content": "Hi"}], max_tokens=1)
    assert model.tokenizer.decode(reply.prompt_tokens) == "Hi\né\n<é>\nA:"


def test_another_encoding_is_named(folder):
    write(folder, files := hugging_face(folder), str.encode)
    for name, text in files.items():
        for encoding in ("utf-16", "latin-1"):
            if encoding == "utf-16" or not text.encode(encoding, "ignore").isascii():
                (folder / name).write_bytes(text.encode(encoding, "ignore"))
                with pytest.raises(dunnock.DunnockError, match=f"{name} is not UTF-8"):
                    dunnock.load(folder)
        write(folder, {name: text}, str.encode)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.py", "# é\nclass Config:\n    n_head = 3\n"),
        ("config.json", as_json({"n_head": 3})),
        ("meta_000001.json", as_json({"model_config": {"n_head": 3}})),
    ],
    ids=["python", "json", "nanochat"],
)
def test_settings_beside_a_checkpoint(folder, style, name, text):
    torch.save(tiny_nanogpt().state, folder / "model_000001.pt")
    write(folder, {name: text}, STYLES[style])
    assert dunnock.load(folder, "bytes").info.settings["n_head"] == 3


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        ("tokenizer", "\n" + as_json({"é": 0, "b": 1, "a": 2}), [2, 1, 0]),
        ("vocab.txt", "é\nb\na\n", [2, 1, 0]),
        ("input.txt", "éb\na\n", [1, 2, 3]),
        ("own.model", "minbpe v1\n\n0\n97 98\n", [256, 195, 169]),
    ],
    ids=["no suffix", "lines", "training text", "minbpe"],
)
def test_a_tokenizer(folder, style, name, text, ids):
    write(folder, {name: text}, STYLES[style])
    assert read_tokenizer(folder / name).encode("abé") == ids
