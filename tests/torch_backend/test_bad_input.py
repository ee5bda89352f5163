"""An absent device, an absent PyTorch, and a capture that fails."""

import subprocess
import sys

import pytest
import torch

import dunnock
from dunnock import DunnockError
from dunnock.backends.torch import devices
from dunnock.cli.main import main
from dunnock.loading import checked_runtime
from support.devices import Recording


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


def test_mps_needs_a_pytorch_whose_attention_reads_our_masks(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert str(devices.open_device("mps", "bfloat16")) == "mps:0 in bfloat16"
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.12.1"))
    with pytest.raises(DunnockError, match=r"mps needs PyTorch 2\.13.*--upgrade torch"):
        dunnock.load("no such model", device="mps")


@pytest.mark.usefixtures("two_old_gpus")
def test_threads_are_not_ignored_in_silence(caplog):
    checked_runtime("auto", device="auto")
    assert not caplog.messages
    checked_runtime("auto", threads=2, device="auto")
    assert "runs on cuda, so threads applies only" in caplog.text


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
    assert ['pip install "dunnock[torch]"' in each for each in errors] == [True] * 3


def test_the_flags(tiny_folder, capsys):
    arguments = ["run", str(tiny_folder), "--tokenizer", "bytes", "-p", "a", "-n", "3"]
    assert main([*arguments, "--backend", "torch", "--device", "cpu", "--dtype", "bfloat16"]) == 0
    assert "PyTorch on cpu in bfloat16" in capsys.readouterr().err
    assert main([*arguments, "--device", "tpu"]) == 2
    assert "cuda:N" in capsys.readouterr().err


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


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_a_real_capture_that_fails(tiny, tiny_folder):
    """In a process of its own, as PyTorch may not recover fully."""
    script = f"""if True:
        import dunnock
        from dunnock.backends.torch.rowwise import FUNCTIONS
        silu = FUNCTIONS["silu"]
        FUNCTIONS["silu"] = lambda x: silu(x) + 0 * x.sum().item()
        model = dunnock.load({str(tiny_folder)!r}, "bytes", device="cuda")
        print(model.generate("a", seed=1, max_tokens=20).tokens)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "runs eagerly" in done.stderr
    assert done.stdout.strip() == str(tiny.generate("a", seed=1, max_tokens=20).tokens), done.stderr
