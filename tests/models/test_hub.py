"""The real client of the Hugging Face hub, against a hub of our own on this machine."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import unquote, urlsplit

import pytest
import tokenizers
from huggingface_hub import constants

import dunnock
from support.models import edit_json, save_recital

NAME = "someone/tiny"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves its server's `folder` as the one repository."""

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        self.server.asked.append(path)
        files = {each.name: each.read_bytes() for each in folder.iterdir()}
        commit = digest(repr(sorted(files)).encode())
        if NAME not in path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in files.items()
            ]
            self.answer(200, json.dumps(entries).encode(), {})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            facts = {"id": NAME, "sha": commit, "siblings": siblings}
            self.answer(200, json.dumps(facts).encode(), {})
        elif self.server.is_gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            content = files[path.rpartition("/")[2]]
            self.answer(200, content, {"ETag": digest(content), "X-Repo-Commit": commit})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = save_recital(tmp_path / "repository", [5, 6, 7])
        server.asked, server.is_gated = [], False
        address = f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}


def test_only_one_form_of_each_thing_is_fetched_and_only_once(hub):
    for name in ("pytorch_model.bin", "vocab.json", "merges.txt", "model.onnx", "modeling.py"):
        (hub.folder / name).write_text(name)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(256)}, "w0")
    tokenizers.Tokenizer(words).save(str(hub.folder / "tokenizer.json"))
    assert dunnock.load(NAME).generate("w1", max_tokens=2).tokens == [5, 6]
    assert fetched(hub) == {"config.json", "model.safetensors", "tokenizer.json"}
    hub.asked.clear()
    dunnock.load(NAME)
    assert not hub.asked


def test_shards_of_any_name_and_a_tokenizer_of_the_older_form(hub):
    shard = "model.safetensors-00001-of-00001.safetensors"
    shutil.move(hub.folder / "model.safetensors", hub.folder / shard)
    (hub.folder / "model.safetensors.index.json").write_text("{}")
    edit_json(hub.folder / "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(["a"], 256, show_progress=False)
    library.save_model(str(hub.folder))
    (hub.folder / "special_tokens_map.json").write_text('{"eos_token": "!"}')
    model = dunnock.load(NAME)
    assert model.tokenizer.encode("a b") == library.encode("a b").ids
    assert model.info.defaults["stop_tokens"] == (library.token_to_id("!"),)


def test_each_refusal_names_its_cause(hub, monkeypatch):
    def refused(name, cause):
        with pytest.raises(dunnock.DunnockError, match=cause):
            dunnock.load(name, "bytes")

    refused("someone/else", "shows no such model")
    hub.is_gated = True
    refused(NAME, "is gated. Accept its terms")
    hub.is_gated = False
    shutil.move(hub.folder / "model.safetensors", hub.folder / "ckpt.pt")
    refused(NAME, f"has no model.safetensors.*hf download {NAME}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("someone/else", "Unset HF_HUB_OFFLINE")
