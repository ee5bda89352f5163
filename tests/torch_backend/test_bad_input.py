"""An absent device, an absent PyTorch, too little memory and a capture that fails."""

import contextlib
import itertools
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dunnock
from dunnock import DunnockError
from dunnock.backends.torch import devices, rowwise, storage
from support.commands import dunnock_command
from support.devices import Recording, tensors_in
from support.models import random_ids


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)


@pytest.fixture
def two_old_gpus(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    answers = {"is_available": True, "device_count": 2, "current_device": 1}
    answers |= {"get_device_capability": (7, 5), "get_device_name": "Tesla T4"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"device": "cuda"}, "built without CUDA. Install a CUDA build"),
        ({"device": torch.device("cuda", 1), "backend": "module"}, "cuda:1 is absent"),
        ({"device": "mps"}, "mps is absent.*Apple silicon"),
        *(({"device": each}, "cuda:N, mps or auto") for each in ("gpu", "cuda:", "cuda:-1", 0)),
        ({"device": "cuda", "backend": "native"}, "only on the CPU"),
        ({"device": "mps", "backend": "numpy"}, "only on the CPU"),
        ({"dtype": "bfloat16"}, "is for a GPU"),
        ({"dtype": "float16", "device": "auto", "backend": "native"}, "is for a GPU"),
        ({"dtype": "int8", "backend": "torch"}, "dtype.*bfloat16"),
        ({"dtype": torch.float64, "backend": "torch"}, "dtype.*bfloat16"),
    ],
)
def test_what_cannot_be_had_is_refused_before_the_model_is_opened(arguments, words):
    with pytest.raises(DunnockError, match=words):
        dunnock.load("no such model", **arguments)


@pytest.mark.usefixtures("no_gpu")
def test_a_cuda_build_without_a_driver(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with pytest.raises(DunnockError, match="Install a driver"):
        dunnock.load("no such model", device="cuda")


@pytest.mark.usefixtures("two_old_gpus")
def test_which_gpu_is_chosen():
    assert devices.best_gpu() == "cuda"
    places = [str(devices.open_device(name, "float16").place) for name in ("cuda", "cuda:0")]
    assert places == ["cuda:1", "cuda:0"]
    with pytest.raises(DunnockError, match="cuda:2 is absent: PyTorch finds cuda:0 to cuda:1"):
        devices.open_device("cuda:2", "float32")
    with pytest.raises(DunnockError, match="Tesla T4 has no bfloat16"):
        devices.open_device("cuda", "bfloat16")


def test_a_pytorch_that_is_too_old(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    with pytest.raises(DunnockError, match="pip install --upgrade torch"):
        dunnock.load("no such model", backend="torch")


@pytest.mark.usefixtures("no_gpu")
def test_auto_without_a_gpu_is_the_cpu(tiny_folder, caplog):
    assert dunnock.load(tiny_folder, "bytes", device="auto").backend == "native"
    assert dunnock.load(tiny_folder, "bytes", device="auto", backend="torch").backend == "torch"
    assert not caplog.messages
    assert dunnock.load(tiny_folder, "bytes", device="auto", dtype="float16").backend == "native"
    assert "not in float16" in caplog.text


def test_without_pytorch(tiny_folder):
    script = f"""if True:
        import sys
        sys.modules["torch"] = None
        import dunnock
        print(dunnock.load({str(tiny_folder)!r}, "bytes", device="auto").backend)
        for arguments in [dict(device="cuda"), dict(device="mps"), dict(backend="torch")]:
            try:
                dunnock.load({str(tiny_folder)!r}, "bytes", **arguments)
            except dunnock.DunnockError as error:
                print(error)
    """
    first, *errors = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert first == "native"
    assert ["pip install 'dunnock[torch]'" in each for each in errors] == [True] * 3


def test_the_flags(tiny_folder):
    arguments = "run", tiny_folder, "--tokenizer", "bytes", "-p", "a", "-n", 3, "--threads", 1
    flags = "--backend", "torch", "--device", "cpu", "--dtype", "bfloat16"
    status, _, errors = dunnock_command(*arguments, *flags)
    assert (status, "PyTorch on cpu in bfloat16" in errors) == (0, True), errors
    status, _, errors = dunnock_command(*arguments, "--device", "tpu")
    assert (status, "cuda:N" in errors) == (2, True)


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


@pytest.fixture
def recording(monkeypatch, tiny_folder):
    """The tiny model, with a cache that starts small and steps that are recorded."""
    monkeypatch.setattr(storage, "_FIRST_BYTES", 1)
    monkeypatch.setattr("dunnock.backends.torch.open_device", lambda *_: Recording())
    return dunnock.load(tiny_folder, "bytes", backend="torch")


def test_weights_that_do_not_fit(tiny_folder):
    with (
        pytest.raises(DunnockError, match=r"too little memory on cpu for the model's w.*bfloat16"),
        Scarcity(lambda tensor: tensor.nbytes > 50_000),
    ):
        dunnock.load(tiny_folder, "bytes", backend="torch")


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


def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_so_once(
    recording, tiny, monkeypatch, caplog
):
    def refuse(device, work):
        raise RuntimeError("operation not permitted when stream is capturing\nand much advice")

    monkeypatch.setattr(Recording, "record", refuse)
    found, expected = (each.generate("a", seed=1, max_tokens=140) for each in (recording, tiny))
    assert found.tokens == expected.tokens
    (message,) = caplog.messages
    assert "(operation not permitted when stream is capturing). It runs eagerly" in message


@pytest.fixture
def cuda(gpu):
    return gpu if gpu == "cuda" else pytest.skip("needs CUDA")


@pytest.mark.gpu
def test_a_real_capture_that_fails(cuda, tiny, tiny_folder, monkeypatch, caplog):
    silu = rowwise.FUNCTIONS["silu"]
    monkeypatch.setitem(rowwise.FUNCTIONS, "silu", lambda x: silu(x) + 0 * x.sum().item())
    model = dunnock.load(tiny_folder, "bytes", device=cuda)
    found, expected = (each.generate("a", seed=1, max_tokens=20) for each in (model, tiny))
    assert (found.tokens, "runs eagerly" in caplog.text) == (expected.tokens, True)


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
