"""The module back end on a device. The meta device refuses the CPU's tensors, as a GPU does."""

import json

import numpy as np
import pytest
import torch
from loading.test_zoo import LEAKING_LINES, NATIVE
from loading.test_zoo import load as load_zoo
from torch import nn

import dunnock
from dunnock import DunnockError
from dunnock.backends.module.moving import moved
from dunnock.backends.torch import Device
from dunnock.usercode.opening import open_model
from support.models import mean_kl, random_ids
from support.needs import shared
from support.own_model import LEAKS, last_rows, new_module, source_with

META = torch.device("meta")
IDS = random_ids(20)


class Careless(nn.Module):
    """Written with no thought for devices."""

    def __init__(self):
        super().__init__()
        self.tokens, self.out = nn.Embedding(256, 8), nn.Linear(8, 256)
        self.decay = torch.linspace(0.1, 0.9, 8)  # no buffer, so `to` leaves it behind

    def forward(self, ids):
        x, state, states = self.tokens(ids), torch.zeros(1, 8), []
        for t in range(ids.shape[1]):
            states.append(state := state * self.decay + x[:, t])
        mask = torch.tril(torch.ones(ids.shape[1], ids.shape[1]))
        x += mask @ torch.stack(states, 1)
        return self.out(x.masked_fill(torch.arange(8) == 3, 0))


def test_tensors_that_the_code_makes_follow_it_to_the_device():
    with pytest.raises(RuntimeError, match="device"):
        Careless().to(META)(torch.tensor([IDS], device=META))
    model = moved(open_model(Careless(), code=None, settings={}), META, torch.float32)
    assert model.module.decay.device == META
    logits = model.logits(torch.tensor([IDS]))
    assert (logits.device, logits.shape) == (META, (20, 256))


# Which rows an expert takes depends on values, and a meta tensor has none.
@pytest.mark.parametrize("name", [each for each in (*NATIVE, *LEAKING_LINES) if each != "moe-top2"])
def test_the_zoo_moves(name):
    folder = shared(f"zoo/{name}")
    how = json.loads((folder / "expected.json").read_text())["load"]
    model = open_model(folder / how["path"], code=str(folder / how["code"]), settings=how["set"])
    model = moved(model, META, torch.float32)
    with torch.inference_mode():
        logits = model.logits(torch.tensor([[1, 2]]))
        assert (logits.device, logits.shape[-1]) == (META, model.rows)
        if model.stepper:
            logits, state = model.stepper.step(torch.tensor([[1]]), model.stepper.initial(), 0)
            assert {each.device for each in (logits, *state)} == {META}


@pytest.mark.parametrize(("dtype", "least", "most"), [(None, -1, 1e-9), ("bfloat16", 1e-8, 2e-3)])
def test_a_module_takes_a_device_and_a_dtype_and_the_callers_stays(device, dtype, least, most):
    module, _ = new_module(source_with(LEAKS))
    model = dunnock.load(module, "bytes", backend="module", device=device, dtype=dtype)
    assert least < mean_kl(last_rows(module, IDS), model.logits(IDS)) < most
    assert {(each.device.type, each.dtype) for each in module.parameters()} == {
        ("cpu", torch.float32)
    }


def test_samples_keep_their_own_state_in_a_narrow_dtype(device):
    model, _ = load_zoo("char-gru", backend="module", device=device, dtype="bfloat16")
    exact, _ = load_zoo("char-gru", backend="module")
    for sample in model.candidates("The ", samples=3, seed=0, max_tokens=6, logprobs=0):
        expected = exact.score(sample.tokens, "The ").logprobs
        np.testing.assert_allclose([each.logprob for each in sample.logprobs], expected, atol=0.1)


@pytest.mark.parametrize("stage", ["moving", "running"])
def test_a_module_that_cannot_go_there_says_so(monkeypatch, stage):
    def refuse(*_):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    device = Device(META, torch.float32)
    monkeypatch.setattr("dunnock.backends.torch.open_device", lambda *_: device)
    if stage == "moving":
        monkeypatch.setattr("dunnock.backends.module.backend.moved", refuse)
    with pytest.raises(DunnockError, match=r"^Net runs on the CPU in float32, but not on meta"):
        dunnock.load(new_module()[0], "bytes", backend="module", device="mps")


@pytest.mark.gpu
def test_a_model_that_cannot_be_captured_falls_back_on_the_gpu(gpu):
    module, _ = new_module(source_with(LEAKS))
    model = dunnock.load(module, "bytes", device=gpu)
    assert (model.backend, gpu in repr(model)) == ("module", True)
    np.testing.assert_allclose(model.logits(IDS), last_rows(module, IDS), atol=1e-4)
