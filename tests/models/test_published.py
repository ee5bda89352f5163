"""SmolLM2 and GPT-2 themselves, against transformers in float32."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import dunnock
from support import needs
from support.models import mean_kl, reference, reference_greedy, reference_logits

TEXT = (
    "The dunnock is a small brown bird of hedges and gardens. It's often taken for a sparrow, but "
    "its bill is thin, and it feeds on the ground in short, shuffling hops. A clutch has 3–5 eggs. "  # noqa: RUF001
)


@pytest.fixture(scope="module", params=[needs.SMOLLM2, needs.GPT2])
def name(request):
    needs.hub_folder(request.param)
    return request.param


@pytest.fixture(scope="module")
def expected(name):
    return reference(needs.hub_folder(name))


@pytest.fixture(scope="module")
def model(name):
    return dunnock.load(name)


def test_logits_and_greedy_text(model, expected):
    ids = model.tokenizer.encode(TEXT)
    np.testing.assert_allclose(
        model.logits(ids), reference_logits(expected, ids), rtol=0, atol=1e-3
    )
    greedy = model.generate("Once upon a time", temperature=0, max_tokens=24)
    assert greedy.tokens == reference_greedy(expected, greedy.prompt_tokens, 24)
    assert model.info.assumptions == []


def test_a_long_text(name, model, expected):
    """About one row in a hundred of GPT-2's is shifted as a whole by float32 rounding, which also
    puts transformers up to 2.3e-3 from its own float64. A shift changes no probability."""
    ids = model.tokenizer.encode(TEXT * 10)
    ours, theirs = torch.tensor(model.logits(ids)), torch.tensor(reference_logits(expected, ids))
    assert (ours.log_softmax(-1) - theirs.log_softmax(-1)).abs().max() < 1e-3
    rows_apart = ((ours - theirs).abs().amax(-1) > 1e-3).float().mean()
    assert rows_apart <= (0.02 if name == needs.GPT2 else 0)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_8_bits_on_wikitext(name, model, expected, backend):
    """NumPy rounds activations as coarsely as any instruction set does, whichever this CPU has."""
    text = needs.shared("data/text/wikitext2_test.txt").read_text()[:8000]
    ids = model.tokenizer.encode(text)[:1024]
    narrow = dunnock.load(name, bits=8, backend=backend)
    windows = [ids[:512], ids[512:]]
    divergence = np.mean(
        [mean_kl(reference_logits(expected, w), narrow.logits(w)) for w in windows]
    )
    print(f"mean KL {divergence:.5f}")
    assert divergence <= 0.004


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("bits", [0, 8])
def test_a_cached_model_runs_with_no_network_no_pytorch_and_little_memory(name, bits):
    script = f"""if True:
        import sys
        def refuse(event, arguments):
            assert not event.startswith("socket."), event
        sys.addaudithook(refuse)
        import dunnock
        model = dunnock.load({name!r}, bits={bits})
        model.generate({TEXT * 8!r}, max_tokens=32, ignore_eos=True)
        assert "torch" not in sys.modules
        pool = model._speaker.scheduler.pool
        peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
        print(int(peak) * 1024, model.info.parameters, len(pool._users) * pool.page_bytes)
    """
    peak, parameters, cache = map(
        int, subprocess.check_output([sys.executable, "-c", script]).split()
    )
    weights = parameters * (1 if bits else 4 if name == needs.GPT2 else 2)
    assert peak < weights + cache + 200e6


def test_prompts_get_only_what_the_tokenizer_adds(model, name):
    assert model.generate("Hello", max_tokens=0).prompt_tokens == model.tokenizer.encode("Hello")
    start = 50256 if name == needs.GPT2 else 1
    assert model.generate("", max_tokens=1).prompt_tokens == [start]
