"""How much of the device's memory is taken, and what happens when there is no more."""

import contextlib
import dataclasses
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dunnock
from dunnock import DunnockError, plan
from dunnock.backends.torch import Device, TorchBackend
from support.devices import Recording, Valueless, tensors_in
from support.models import random_ids
from support.own_model import new_module

MEGABYTE = 1 << 20


class Ledger(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive. None is left to the garbage collector."""

    def __init__(self, kind):
        super().__init__()
        self._kind, self._sizes, self.peak = kind, weakref.WeakKeyDictionary(), 0

    @property
    def held(self):
        return sum(self._sizes.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for each in tensors_in(result):
            if each.device.type == self._kind:
                self._sizes[each.untyped_storage()] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, self.held)
        return result


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def of_smollm2s_width(layers):
    def matrix(rows, columns=576):
        return plan.Floats((np.broadcast_to(np.float32(0), (rows, columns)),))

    table = matrix(49152)
    x = plan.lookup(table, plan.token())
    for layer in range(layers):
        ports = [plan.linear(x, matrix(64 * heads)).reshape(heads, 64) for heads in (9, 3, 3)]
        x += plan.linear(plan.attention(*ports, channel=layer).reshape(-1), matrix(576))
        x += plan.linear(plan.apply("silu", plan.linear(x, matrix(3072))), matrix(576, 3072))
    return plan.Plan({"logits": plan.head(x, table)})


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_largest_steps_need_little_beside_the_weights_and_the_cache(dtype):
    """Graphs and eager steps each have a pool of their own, so each may take half a gigabyte."""
    device = Valueless("cuda", dtype)
    device.record = lambda work: work
    whole = dataclasses.replace(of_smollm2s_width(3), half_cache=device.is_narrow)
    backend, pages = TorchBackend(device), list(range(256))
    with Ledger("meta") as ledger:
        program = backend.compile(whole)
        weights = ledger.held
        cache = backend.new_cache(whole.layout, len(pages))
        backend.run(program, cache, [([1], 8191, pages, 1, 0, 0)] * 64)
        backend.run(program, cache, [([1] * 256, 7936, pages, 170, 0, 0)])
        backend.run(program, cache, [([1] * 2, 8190, pages, 1, 0, 0)] * 64)
    assert weights == (49152 + 3 * (960 + 576 + 2 * 3072)) * 576 * dtype.itemsize
    working = ledger.peak - weights - len(pages) * whole.layout.page_bytes
    assert 50 * MEGABYTE < working < 300 * MEGABYTE


def test_a_long_prompt_does_not_leave_a_block_of_each_size_with_pytorch(monkeypatch):
    device, releases = Valueless("cuda", torch.float32), []
    whole, backend, pages = of_smollm2s_width(1), TorchBackend(device), list(range(256))
    program, cache = backend.compile(whole), backend.new_cache(whole.layout, len(pages))
    monkeypatch.setattr(device, "_empty_cache", lambda: releases.append(start))
    for start in (0, 4096, 4352, 7936, 0, 4096, 7936):
        backend.run(program, cache, [([1] * 256, start, pages, 0, 0, 0)])
    assert releases == [4096, 4352, 7936]


@pytest.mark.usefixtures("no_collection")
def test_a_dropped_model_gives_all_back_at_once(tiny_folder):
    with Ledger("cpu") as ledger:
        model = dunnock.load(tiny_folder, "bytes", backend="torch")
        model.generate("abc", max_tokens=3, samples=2, drugs={"A": 0.1})
    assert ledger.held > 400_000
    del model
    assert ledger.held == 0


class Scarcity(TorchDispatchMode):
    """Runs out of memory at any new tensor of which `fails` says so."""

    def __init__(self, fails):
        super().__init__()
        self._fails = fails

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        old = {each.untyped_storage().data_ptr() for each in tensors_in(args)}
        for each in tensors_in(result):
            if each.untyped_storage().data_ptr() not in old and self._fails(each):
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


@pytest.mark.usefixtures("no_collection")
def test_weights_that_do_not_fit_leave_room_to_take_the_advice(tiny_folder):
    with (
        pytest.raises(DunnockError, match=r"little memory on cpu for the model's w.*bfloat16") as e,
        Ledger("cpu") as ledger,
        Scarcity(lambda _: ledger.held > 300_000),
    ):
        dunnock.load(tiny_folder, "bytes", backend="torch")
    assert (ledger.peak > 300_000, ledger.held, bool(e.value.__traceback__)) == (True, 0, True)


def test_a_module_that_does_not_fit(monkeypatch):
    def move(model, place, dtype):
        places.append(place.type)
        if place.type == "meta":
            raise torch.OutOfMemoryError("CUDA out of memory.")

    places, device = [], Device(torch.device("meta"), torch.float32)
    monkeypatch.setattr("dunnock.backends.torch.open_device", lambda *_: device)
    monkeypatch.setattr("dunnock.backends.module.backend.moved", move)
    with pytest.raises(DunnockError, match=r"^There is too little memory on meta for the model's"):
        dunnock.load(new_module()[0], "bytes", backend="module", device="cuda")
    assert places == ["meta", "cpu"]


def test_a_request_that_does_not_fit_fails_and_the_model_goes_on(recording, tiny):
    prompts, options = [random_ids(40, seed=n) for n in range(30)], {"seed": 0, "max_tokens": 5}
    expected = tiny.generate(prompts[0], **options).tokens
    with Scarcity(lambda tensor: tensor.nbytes > 300_000):
        assert recording.generate(prompts[0], **options).tokens == expected
        with pytest.raises(DunnockError, match=r"too little memory.*fewer tokens.*cache_mb"):
            recording.batch(prompts, **options)
        # Its first page is reused, and so must have outlived the failure.
        assert recording.generate(prompts[0], **options).tokens == expected
    assert recording._speaker.scheduler.pool.in_use == 0


def test_memory_may_run_out_at_any_moment(recording, tiny):
    options = {"seed": 0, "max_tokens": 3, "samples": 2}
    for moment in itertools.count(0, 13):
        prompt, count = random_ids(34, seed=moment), itertools.count()
        scarcity = Scarcity(lambda _, count=count, moment=moment: next(count) == moment)
        with contextlib.suppress(DunnockError), scarcity:
            recording.generate(prompt, **options)
        found, expected = (each.generate(prompt, **options) for each in (recording, tiny))
        assert found.score == pytest.approx(expected.score, 1e-4)
        if next(count) <= moment:  # the whole request came before it
            break
    assert moment > 200


def test_the_host_may_be_too_full_to_take_the_cache(recording, tiny):
    prompt, options = random_ids(40), {"seed": 0, "max_tokens": 5}
    recording.generate(prompt, **options)
    with pytest.raises(DunnockError, match="too little memory"), Scarcity(lambda _: True):
        recording.generate(prompt, **options)
    assert recording.generate(prompt, **options).tokens == tiny.generate(prompt, **options).tokens


def test_a_step_whose_graph_does_not_fit_runs_eagerly(recording, tiny, monkeypatch, caplog):
    def record(device, work):
        if next(attempts) < 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return original(device, work)

    attempts, original = itertools.count(), Recording.record
    monkeypatch.setattr(Recording, "record", record)
    found, expected = (each.generate("a", seed=1, max_tokens=140) for each in (recording, tiny))
    assert found.tokens == expected.tokens
    (message,) = caplog.messages
    assert "(too little memory). It runs eagerly" in message
    assert recording._speaker.scheduler.backend.device.recordings > 0


@pytest.mark.gpu
def test_a_real_lack_of_memory(cuda, tiny, tiny_folder):
    model = dunnock.load(tiny_folder, "bytes", device=cuda)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(DunnockError, match="too little memory"):
            model.batch([random_ids(100, seed=n) for n in range(64)], max_tokens=50)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    found, expected = (each.generate("a", seed=1, max_tokens=20) for each in (model, tiny))
    assert found.tokens == expected.tokens
