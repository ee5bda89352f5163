"""The sound files that cases start from: a folder for each, under a folder for each target."""

import argparse
import dataclasses
import io
import json
import pickle
import pickletools
import struct

import numpy as np
import safetensors.numpy
import sentencepiece
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from dunnock.loading import checked_source, prepare
from dunnock.loading.fingerprint import fingerprint
from dunnock.store import save, save_head
from dunnock.text import read_tokenizer
from fuzz.packs import with_facts
from fuzz.targets import named_tokenizer
from support import originals, pickled, stored
from support.models import save_recital
from support.originals import Original

CORPUS = ["the dunnock is a small bird that sings in the hedge, and it's often there at dawn."] * 5
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
SIZES = {"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 256}


def make(root):
    def folder(target, name):
        (root / target / name).mkdir(parents=True)
        return root / target / name

    _pytorch(folder)
    _raw(folder)
    _huggingface(folder)
    for name, files in _tokenizers().items():
        _write(folder("tokenizers", name), files)
    _packs(folder, root)


def _write(folder, files):
    for name, content in files.items():
        if name.endswith(".pkl"):
            content = pickle.dumps(content, 4)
        elif not isinstance(content, bytes | str):
            content = json.dumps(content)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def _in_legacy_format(state):
    """PyTorch names and orders the storages by their addresses. Here they are numbered."""
    torch.save(state, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    stream.seek(0)
    for _ in range(4):
        list(pickletools.genops(stream))
    pickles, keys = stream.getvalue()[: stream.tell()], pickle.load(stream)
    storages = {}
    for key in keys:
        count = stream.read(8)
        storages[key.encode()] = count + stream.read(4 * int.from_bytes(count, "little"))
    order = sorted(storages, key=pickles.index)
    for number, key in enumerate(order):
        pickles = pickles.replace(struct.pack("<I", len(key)) + key, b"\2\0\0\0%02d" % number)
    numbers = pickle.dumps([f"{number:02}" for number in range(len(order))], 2)
    return pickles + numbers + b"".join(map(storages.get, order))


def _pytorch(folder):
    gpt = Original(originals.nanogpt, **SIZES, block_size=16, bias=False)
    extras = {
        "iter_num": np.int64(3),
        "best_val_loss": torch.tensor(1.5),
        "config": argparse.Namespace(dataset="birds", colour=pickled.Colour.RED, seen={1, 2}),
        "history": np.arange(4.0).reshape(2, 2),
        "chars": ["a", "b"],
    }
    originals.save_nanogpt(folder("pytorch", "zip") / "ckpt.pt", gpt, **extras)
    legacy = folder("pytorch", "legacy")
    (legacy / "ckpt.pt").write_bytes(_in_legacy_format(gpt.state))
    config = "n_embd = 2 * 4\nclass C:\n  n_head = n_embd // 4\nif x:\n  c = dict( n_head = 2 )"
    _write(legacy, {"config.py": config})
    experts = Original(originals.nanogpt, **SIZES, block_size=16, bias=True, n_exp=3, top_k=2)
    originals.save_nanogpt(folder("pytorch", "experts") / "ckpt.pt", experts)
    sizes = SIZES | {"n_embd": 24, "n_kv_head": 1, "sequence_len": 16, "window_pattern": "SL"}
    chat = Original(originals.nanochat, **sizes, parts="lambdas values smear", gate=(12, 3))
    originals.save_nanochat(folder("pytorch", "nanochat"), chat)
    whole = torch.nn.Module()
    for name, tensor in gpt.state.items():
        *path, last = name.split(".")
        holder = whole
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, torch.nn.Module())
            holder = getattr(holder, part)
        holder.register_parameter(last, torch.nn.Parameter(tensor))
    content = {"model": whole, "config": pickled.Config(2)}
    torch.save(content, folder("pytorch", "module") / "ckpt.pt")


def _raw(folder):
    sizes = 8, 16, 1, 2, 1, 256, 16
    vectors, matrices, tables = 3 * 8, 256 * 8 + 3 * 64 + 3 * 128, 16 * 4
    grouped = stored.numbers(vectors + matrices // 2).tobytes()  # any bytes make sound codes
    for version, body in enumerate(
        [stored.numbers(vectors + matrices + tables), stored.numbers(vectors + matrices), grouped]
    ):
        header = struct.pack("<Ii7iBi", 0x616B3432, version, *sizes, 1, 4).ljust(256, b"\0")
        header = header if version else struct.pack("<7i", *sizes)
        _write(folder("llama2c", f"version-{version}"), {"model.bin": header + bytes(body)})
    for variant in "AE":
        bitnet = Original(
            originals.bitnet, variant=variant, exported=True, sizes=(1, 8, 7, 256, 16)
        )
        originals.save_base3(bitnet, folder("base3", variant) / "model.bin")


def _huggingface(folder):
    generation = {"eos_token_id": [2, 3], "bos_token_id": 1, "top_k": 5, "temperature": 0.5}
    generation |= {"stop_strings": ["x"], "suppress_tokens": [4], "num_beams": 1, "top_p": 0.9}
    ramp = {"factor": 2.0, "original_max_position_embeddings": 8}
    yarn = ramp | {"rope_type": "yarn", "beta_fast": 32.0, "mscale": 1.0, "mscale_all_dim": 0.5}
    llama3 = ramp | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    common = {"max_position_embeddings": 16, "head_dim": 6, "rope_theta": 100.0, "extra": 1}
    for name, config in {
        "yarn": {"rope_scaling": yarn, "hidden_act": "silu", "num_key_value_heads": 1},
        "shards": {"model_type": "mistral", "sliding_window": 3, "rope_parameters": llama3},
    }.items():
        place = save_recital(folder("huggingface", name), [5, 6, 7], **common, **config)
        _write(place, {"generation_config.json": generation})
    tensors = safetensors.numpy.load_file(place / "model.safetensors")
    shards = {name: f"model-{n % 2}-of-2.safetensors" for n, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        own = {name: each for name, each in tensors.items() if shards[name] == shard}
        safetensors.numpy.save_file(own, place / shard)
    (place / "model.safetensors").unlink()
    _write(place, {"model.safetensors.index.json": {"weight_map": shards}})


def _library(model, trainer, **parts):
    library = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(library, name, part)
    specials = ["<unk>", "<s>", "</s>"]
    library.train_from_iterator(CORPUS, trainer(special_tokens=specials, show_progress=False))
    return json.loads(library.to_str())


def _tokenizers():
    """The first file of each is the one to name."""
    byte_level = _library(
        models.BPE(),
        trainers.BpeTrainer,
        pre_tokenizer=pre_tokenizers.ByteLevel(),
        decoder=decoders.ByteLevel(),
        post_processor=processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)]),
    )
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Strip(" ", 1)]
    piecewise = _library(
        models.BPE(unk_token="<unk>", continuing_subword_prefix=""),
        trainers.BpeTrainer,
        normalizer=normalizers.Sequence([normalizers.Prepend(" "), normalizers.Replace("q", "k")]),
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first"),
        decoder=decoders.Sequence(steps),
    )
    words = _library(
        models.WordLevel(unk_token="<unk>"),
        trainers.WordLevelTrainer,
        pre_tokenizer=pre_tokenizers.Split(tokenizers.Regex(r"\s"), "removed"),
        decoder=decoders.Sequence([decoders.WordPiece(), decoders.Strip(" ", 0, 1)]),
    )
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=40,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "add_eos_token": True}
    config["added_tokens_decoder"] = {"40": {"content": "<|end|>", "special": True}}
    config["chat_template"] = [{"name": "default", "template": CHAT}]
    companions = {"tokenizer_config.json": config, "added_tokens.json": {"<pad>": 41}}
    pieces = [b"<unk>", b"<s>", b"</s>", b"<0x41>", b"th", *map(str.encode, sorted(set(CORPUS[0])))]
    scored = b"".join(struct.pack("<fI", -n, len(each)) + each for n, each in enumerate(pieces))
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257}
    tiktoken = {"pat_str": r" ?\w+|\W", "mergeable_ranks": ranks, "special_tokens": {"<|e|>": 258}}
    letters = dict(enumerate(sorted(set(CORPUS[0]))))
    merges = "\n".join(map(" ".join, byte_level["model"]["merges"]))
    return {
        "byte-level": {"tokenizer.json": byte_level, **companions},
        "piecewise": {"tokenizer.json": piecewise},
        "word-level": {"tokenizer.json": words},
        "merges": {"vocab.json": byte_level["model"]["vocab"], "merges.txt": merges},
        "sentencepiece": {"tokenizer.model": proto.getvalue(), **companions},
        "llama2c": {"tokenizer.bin": bytes(4) + scored},
        "tiktoken": {"tokenizer.pkl": tiktoken},
        "minbpe": {"tokenizer.model": "minbpe v1\n\\w+|\\W\n1\n<|e|> 258\n116 104\n256 101\n"},
        "byte-merges": {"tokenizer.pkl": {"merges": {(116, 104): 256, (256, 101): 257}}},
        "characters": {"meta.pkl": {"itos": letters, "vocab_size": len(letters)}},
        "words": {"vocab.json": {"stoi": {"<unk>": 0, "the": 1, "bird": 2, "sings": 3}}},
        "lines": {"vocab.txt": "<unk>\nthe\nbird\nsings\n"},
    }


def _packs(folder, root):
    save(folder("packs", "every-op") / "model.dunnock", with_facts(stored.sample()))
    narrow = dataclasses.replace(stored.sample_at_4_bits(), tokenizer=stored.sample().tokenizer)
    save(folder("packs", "int4") / "model.dunnock", with_facts(narrow))
    chat = prepare(checked_source(root / "pytorch/nanochat", "bytes"), 8)
    save(folder("packs", "nanochat") / "model.dunnock", chat)
    for each in sorted((root / "tokenizers").iterdir()):
        tokenizer = read_tokenizer(named_tokenizer(each))
        model = prepare(checked_source(root / "llama2c/version-0", tokenizer), 0)
        facts = {**model.facts, "assumptions": []}  # they name this run's own folder
        model = dataclasses.replace(model, facts=facts)
        save(folder("packed-tokenizers", each.name) / "model.dunnock", model)

    model = with_facts(narrow)
    head = dataclasses.replace(stored.sample_head(), fingerprint=fingerprint(model.plan))
    save(folder("heads", "inside") / "model.dunnock", dataclasses.replace(model, draft_head=head))
    save((beside := folder("heads", "beside")) / "model.dunnock", model)
    save_head(beside / "head.draft", head)
    folder("plans", "random")
    folder("grammars", "random")
