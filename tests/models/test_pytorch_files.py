"""Reading what torch.save and pickle write, without running any of it."""

import argparse
import collections
import datetime
import logging
import os
import pathlib
import pickle
import re
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
import torch.utils.serialization

import dunnock
from dunnock.checkpoints import open_checkpoint
from dunnock.checkpoints.pytorch import read_pickled
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import to_float32
from support.models import random_ids, reference_logits, save_random
from support.originals import NANOGPT, Original, nanogpt, save_nanogpt, tiny_nanogpt
from support.pickled import Call, Colour, Config, Model, Slotted

IDS = random_ids(20)
FORMATS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 5": {"pickle_protocol": 5},
}


@pytest.fixture(params=FORMATS)
def round_trip(request, tmp_path):
    def save_and_read(content):
        torch.save(content, tmp_path / "saved.pt", **FORMATS[request.param])
        return read_pickled(WeightFile(tmp_path / "saved.pt"))

    return save_and_read


def assert_runs(path, **settings):
    logits = dunnock.load(path, "bytes", settings=settings).logits(IDS)
    np.testing.assert_allclose(logits, tiny_nanogpt().logits(IDS), rtol=0, atol=2e-4)


def test_every_usual_dtype(round_trip):
    names = [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    ]
    tensors = {name: (9 * torch.rand(3, 4)).to(getattr(torch, name)) for name in names}
    for name, tensor in round_trip(tensors).items():
        np.testing.assert_array_equal(to_float32(tensor.read()), tensors[name].float())


def test_views_and_shared_storage(round_trip):
    base = torch.arange(120.0).reshape(4, 5, 6)
    views = [
        base,
        base[1],
        base[2].T,
        base[:, 1::2, 3:],
        base[3, 4, 5],
        base[0, 0].expand(3, 6),
        base[:0],
        torch.nn.Parameter(base[1:]),
    ]
    for read, view in zip(round_trip(views), views, strict=True):
        np.testing.assert_array_equal(read.read(), view.detach())
        if view.ndim:
            np.testing.assert_array_equal(read[1:3], view[1:3].detach())


def test_a_conjugate_and_a_negation_that_pytorch_has_put_off(round_trip):
    turns = torch.polar(torch.ones(3, 2), torch.arange(6.0).reshape(3, 2))
    for view in (turns.conj(), turns.conj().imag, turns.conj()[1, 1]):
        assert view.is_conj() or view.is_neg()
        np.testing.assert_array_equal(round_trip(view).read(), view.resolve_conj().resolve_neg())


def test_what_is_pickled_as_a_harmless_call(round_trip):
    content = [
        torch.relu,
        logging.getLogger("train"),
        re.compile("a+"),
        datetime.time(),
        type(None),
    ]
    assert round_trip(content)[:3] == ["relu", "train", ["a+", re.UNICODE]]
    assert round_trip(Model.Config(n_head=3)) == {"n_head": 3}


def test_objects_become_plain_data(round_trip):
    content = {
        "dataclass": Config(3, pathlib.Path("/runs") / "a b"),
        "slots": Slotted(4),
        "namespaces": [argparse.Namespace(a=1), types.SimpleNamespace(b=b"\xff")],
        "numpy": [np.float32(1.5), np.int64(7), np.bool_(True), np.arange(4).reshape(2, 2).T],
        "torch": [
            torch.device("cuda"),
            torch.bfloat16,
            torch.Size([2, 3]),
            torch.nn.functional.silu,
        ],
        "others": [
            Colour.RED,
            {5},
            collections.defaultdict(int, c=[1]),
            collections.Counter("aa"),
        ],
    }
    assert round_trip(content) == {
        "dataclass": {"n_head": 3, "out": "/runs/a b"},
        "slots": {"n_head": 4},
        "namespaces": [{"a": 1}, {"b": b"\xff"}],
        "numpy": [1.5, 7, True, [[0, 2], [1, 3]]],
        "torch": ["cuda", "torch.bfloat16", [2, 3], "torch.nn.functional.silu"],
        "others": ["red", [5], {"c": [1]}, {"a": 2}],
    }


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("config", [Config(3), argparse.Namespace(num_heads=np.int64(3))])
def test_a_trainers_whole_state(tmp_path, form, config):
    layer = torch.nn.Linear(2, 2)
    optimiser = torch.optim.AdamW(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimiser.step()
    content = {
        "model_state_dict": {f"module._orig_mod.{k}": v for k, v in tiny_nanogpt().state.items()},
        "ema": {"weight": torch.ones(1)},
        "optimizer": optimiser.state_dict(),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimiser, 3),
        "random": [np.random.get_state(), np.random.default_rng(0), torch.get_rng_state()],
        "sparse": torch.eye(2).to_sparse(),
        "config": config,
        "global_step": np.int64(12),
        "val_loss": torch.tensor(2.5, dtype=torch.bfloat16),
    }
    torch.save(content, tmp_path / "last.ckpt", **FORMATS[form])
    assert_runs(tmp_path)
    assert (open_checkpoint(tmp_path).step, open_checkpoint(tmp_path).loss) == (12, 2.5)


def whole_module():
    model = torch.nn.Module()
    for name, tensor in tiny_nanogpt().state.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        owner.register_parameter(leaf, torch.nn.Parameter(tensor))
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    return model


def without_checksums(content, path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(content, path)


def plain_pickle(protocol):
    return lambda content, path: path.write_bytes(pickle.dumps(content, protocol))


SAVES = {
    "whole": torch.save,
    "compiled": lambda model, path: torch.save(torch.compile(model, backend="eager"), path),
    "parallel": lambda model, path: torch.save(torch.nn.DataParallel(model), path),
    "pickle": plain_pickle(4),
    "old pickle": lambda model, path: plain_pickle(2)(model.state_dict(), path),
    "no checksums": without_checksums,
    "mixed": lambda model, path: torch.save({**model.state_dict(), "step": 5}, path),
}


@pytest.mark.parametrize("how", SAVES)
def test_each_way_to_save_a_module(tmp_path, how):
    SAVES[how](whole_module(), tmp_path / "mon modèle.pt")
    assert_runs(tmp_path, n_head=3)


def test_a_damaged_list_of_unsaved_buffers(tmp_path):
    (model := whole_module())._non_persistent_buffers_set = 7
    torch.save(model, tmp_path / "model.pt")
    assert "scratch" in open_checkpoint(tmp_path).tensors


def test_a_checkpoint_named_bin_is_found(tmp_path):
    assert_runs(save_nanogpt(tmp_path / "model.bin").parent)


def test_lightnings_wrapper_and_its_nested_config(tmp_path):
    state = {f"gpt._orig_mod.{name}": each for name, each in tiny_nanogpt().state.items()}
    recorded = {"config": Config(3), "lr": 0.1}
    torch.save({"state_dict": state, "hyper_parameters": recorded}, tmp_path / "last.ckpt")
    assert_runs(tmp_path)


def test_a_module_beside_the_weights_is_not_taken_for_the_model(tmp_path):
    path = save_nanogpt(tmp_path / "ckpt.pt", loss=torch.nn.CrossEntropyLoss())
    assert open_checkpoint(path).module_class is None
    torch.save({"loss": torch.nn.CrossEntropyLoss(), "net": torch.nn.Linear(2, 2)}, path)
    assert open_checkpoint(path).module_class == "torch.nn.modules.linear.Linear"


def test_the_index_of_an_unzipped_checkpoint_is_refused(tmp_path):
    with zipfile.ZipFile(save_nanogpt(tmp_path / "ckpt.pt")) as archive:
        index = archive.extract("ckpt/data.pkl", tmp_path)
    with pytest.raises(dunnock.DunnockError, match="has been unzipped"):
        dunnock.load(index, "bytes")


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))
    return path


def test_gpu_tags_mixed_types_and_compression(tmp_path):
    original = Original(nanogpt, **NANOGPT)
    for name in ("transformer.wte.weight", "lm_head.weight"):
        original.state[name] = original.state[name].bfloat16()

    def to_gpu(name, content):
        if name.endswith("data.pkl"):
            assert b"X\3\0\0\0cpu" in content
            return content.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
        return content

    path = rewritten(save_nanogpt(tmp_path / "ckpt.pt", original), to_gpu, zipfile.ZIP_DEFLATED)
    np.testing.assert_allclose(
        dunnock.load(path, "bytes").logits(IDS), original.logits(IDS), atol=2e-4
    )


@pytest.mark.parametrize("shards", [1, 2])
def test_hugging_face_weights_as_pickles(tmp_path, shards):
    expected = save_random(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    state = expected.state_dict()
    files = (
        ["pytorch_model.bin"]
        if shards == 1
        else [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    )
    places = {name: files[number % shards] for number, name in enumerate(state)}
    for file in files:
        torch.save({name: state[name] for name in state if places[name] == file}, tmp_path / file)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(
            str({"weight_map": places}).replace("'", '"')
        )
    np.testing.assert_allclose(
        dunnock.load(tmp_path, "bytes").logits(IDS), reference_logits(expected, IDS), atol=2e-4
    )


def test_a_state_dict_beside_a_hugging_face_config(tmp_path):
    expected = save_random(tmp_path)
    torch.save({"model": expected.state_dict()}, tmp_path / "tuned.pt")
    logits = dunnock.load(tmp_path / "tuned.pt", "bytes").logits(IDS)
    np.testing.assert_allclose(logits, reference_logits(expected, IDS), atol=2e-4)


def test_a_pickle_that_names_a_function_is_refused_and_nothing_runs(tmp_path):
    marker = tmp_path / "ran"
    calls = {
        "mkdir": Call(os.mkdir, str(marker)),
        "builtins.open": Call(open, str(marker), "w"),
        "subprocess.Popen": Call(subprocess.Popen, ["touch", str(marker)]),
        "torch.serialization.save": Call(torch.save, 1, str(marker)),
        "builtins.eval": eval,
    }
    for name, call in calls.items():
        with pytest.raises(
            dunnock.DunnockError, match=f"names the function '.*{name}|_io.open|io.open"
        ):
            dunnock.load(save_nanogpt(tmp_path / "ckpt.pt", extra=call), "bytes")
        (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": call}))
        with pytest.raises(dunnock.DunnockError, match="runs no code"):
            dunnock.load(save_nanogpt(tmp_path / "ckpt.pt"))
    assert not marker.exists()


def test_a_class_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "my_training.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "object.pkl").write_bytes(b"\x80\2cmy_training\nTrainer\nK\7\x85R.")
    assert read_pickled(WeightFile(tmp_path / "object.pkl")) == 7
    assert "my_training" not in sys.modules


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("share", [0.002, 0.5, 0.999])
def test_a_checkpoint_that_is_still_being_written(tmp_path, form, share):
    path = tmp_path / "ckpt.pt"
    torch.save(tiny_nanogpt().state, path, **FORMATS[form])
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(dunnock.DunnockError, match=r"cut short.*still (being written|writing)"):
        dunnock.load(tmp_path, "bytes")


def test_other_faults(tmp_path):
    path = tmp_path / "ckpt.pt"
    state = tiny_nanogpt().state
    faults = {
        "lfs pull": lambda: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "no state dict, only epoch": lambda: torch.save({"epoch": 3}, path),
        r"several sets of weights \(a, b\)": lambda: torch.save({"a": state, "b": state}, path),
        "no family.*dunnock inspect": lambda: torch.save({"rnn.weight": torch.ones(2)}, path),
        "not plain tensors": lambda: save_nanogpt(
            path, model={k: v.to("meta") for k, v in state.items()}
        ),
        "a tensor has no data": lambda: rewritten(
            save_nanogpt(path), lambda name, data: data[:4] if name.endswith("data/0") else data
        ),
        "big-endian": lambda: rewritten(
            save_nanogpt(path), lambda name, data: b"big" if name.endswith("byteorder") else data
        ),
        "is float8_e5m2": lambda: save_nanogpt(
            path, model={k: v.to(torch.float8_e5m2) for k, v in state.items()}
        ),
        "lacks transformer.h.2.ln_1.weight": lambda: save_nanogpt(
            path, model_args=NANOGPT | {"n_layer": 3}
        ),
        "lacks transformer.ln_f.bias": lambda: save_nanogpt(
            path, model={k: v for k, v in state.items() if k != "transformer.ln_f.bias"}
        ),
    }
    for cause, make in faults.items():
        make()
        with pytest.raises(dunnock.DunnockError, match=cause):
            dunnock.load(path, "bytes")


@pytest.mark.parametrize("form", FORMATS)
def test_random_damage_gives_a_model_or_a_clear_error(tmp_path, form):
    path, random = tmp_path / "ckpt.pt", np.random.default_rng(0)
    torch.save({"model": tiny_nanogpt().state, "config": Config(3)}, path, **FORMATS[form])
    sound, refused = path.read_bytes(), 0
    for _ in range(150):
        content = bytearray(sound)
        content[random.integers(-2000, 4000)] = random.integers(
            256
        )  # the pickle, or the zip's index
        path.write_bytes(content)
        try:
            dunnock.load(path, "bytes", threads=1).logits([1])
        except dunnock.DunnockError:
            refused += 1
    assert refused > 30


def test_optimiser_state_is_never_read(tmp_path, monkeypatch):
    path = save_nanogpt(
        tmp_path / "ckpt.pt", optimizer={"state": {0: {"exp_avg": torch.ones(1 << 22)}}}
    )
    counts, read = [], WeightFile.read
    monkeypatch.setattr(
        WeightFile,
        "read",
        lambda file, offset, count: counts.append(count) or read(file, offset, count),
    )
    assert_runs(path)
    assert sum(counts) < path.stat().st_size / 20
