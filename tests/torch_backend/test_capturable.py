"""What can be proved of a GPU without one. A meta tensor has no values, so to read one fails."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import dunnock
from dunnock.backends.protocol import Noise
from dunnock.backends.torch import TorchBackend, rowwise
from support.devices import Launches, Valueless, tensors_in
from support.every_op import PLANS, SITES
from support.models import save_random


def step(backend, whole, sequences, tokens=1):
    program, cache = backend.compile(whole), backend.new_cache(whole.layout, sequences, sequences)
    spans = [
        ([1] * tokens, 9, [n] * bool(whole.layout.channels), 1, 0, n) for n in range(sequences)
    ]
    masks = [np.ones(3, np.int32)] * sequences * whole.rescores
    backend.run_noised(program, cache, spans, [Noise(1, [1] * SITES)] * sequences, masks)


@functools.cache
def launches_of(name, kind, dtype):
    """Those of a decoding step, and those of a prompt. Experts work otherwise for a single row."""
    backend = TorchBackend(Valueless(kind, dtype))
    whole = dataclasses.replace(PLANS[name], half_cache=backend.device.is_narrow)
    counts = (1, 7) if name == "experts" else (3,)
    for sequences in counts:
        step(backend, whole, sequences)
    assert len(backend.device.recordings) == len(counts)
    with Launches() as prefill:
        step(backend, whole, 2, tokens=2)
    return [call for calls in backend.device.recordings for call in calls], prefill.calls


CASES = [(name, torch.float32) for name in PLANS]
CASES += [(name, torch.float16) for name in ("products", "experts", "attentions")]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_a_decoding_step_never_involves_the_host(name, dtype):
    calls, _ = launches_of(name, "cuda", dtype)
    assert len(calls) > 10
    for op, args, kwargs, result in calls:
        assert {each.device.type for each in tensors_in(args, kwargs, result)} <= {"meta"}, op
        assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}


@pytest.mark.parametrize("reading", [lambda x: x * x.max().item(), lambda x: x[x > 0].sum() * x])
def test_a_step_that_read_a_value_would_fail_here(monkeypatch, reading):
    monkeypatch.setitem(rowwise.FUNCTIONS, "relu", reading)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta|nonzero"):
        step(TorchBackend(Valueless("cuda", torch.float32)), PLANS["functions"], 1)


class Counting(TorchDispatchMode):
    """Calls as the back end makes them. On CUDA, a norm and an attention are each one kernel."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        storages = [each.untyped_storage() for each in tensors_in(args)]
        is_new = tensors_in(result)[0].untyped_storage() not in storages
        self.count += op._schema.is_mutable or is_new
        return result


def test_a_llamas_layer_takes_few_launches(tmp_path, monkeypatch):
    def launches(layers):
        def record(work):
            with counting:
                work()
            return work

        device, counting = Valueless("cuda", torch.bfloat16), Counting()
        device.record = record
        monkeypatch.setattr("dunnock.backends.torch.open_device", lambda *_: device)
        save_random(tmp_path, num_hidden_layers=layers, hidden_size=192)
        dunnock.load(tmp_path, "bytes", backend="torch").generate([1], max_tokens=1)
        return counting.count

    assert launches(3) - launches(2) == 22


@functools.cache
def pytorchs_ops():
    """Its own table of which kernel serves each op on each device."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def has_kernel(name, kind):
    entry = pytorchs_ops()[name]
    keys = {key for keys in entry.get("dispatch", {"Composite": 0}) for key in keys.split(", ")}
    if kind.upper() in keys or (kind == "cuda" and "ufunc_inner_loop" in entry):
        return True
    if "structured_delegate" in entry:
        return has_kernel(entry["structured_delegate"], kind)
    return any(key.startswith("Composite") and "Nested" not in key for key in keys)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_pytorch_has_a_kernel_for_every_call(kind):
    assert not has_kernel("mm.dtype", "mps")
    calls = [
        call for name, dtype in CASES for calls in launches_of(name, kind, dtype) for call in calls
    ]
    names = {op.name().removeprefix("aten::") for op, *_ in calls}
    assert {name for name in names if not has_kernel(name, kind)} == set()
    # MPS has no float64.
    types = {each.dtype for _, *rest in calls for each in tensors_in(rest)}
    floats = {torch.float32, torch.float16, torch.bfloat16}
    assert types == floats | {torch.int64, torch.int32, torch.bool}
