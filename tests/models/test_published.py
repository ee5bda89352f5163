"""SmolLM2 and GPT-2 themselves, against transformers in float32."""

import copy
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
    puts transformers up to 2.3e-3 from its own float64. A shift changes no probability, so those
    are held to float64, whose own rounding does not depend on the CPU."""
    ids = model.tokenizer.encode(TEXT * 10)
    ours, theirs = torch.tensor(model.logits(ids)), torch.tensor(reference_logits(expected, ids))
    exact = torch.tensor(reference_logits(copy.deepcopy(expected).double(), ids))
    assert (ours.log_softmax(-1) - exact.log_softmax(-1)).abs().max() < 1e-3
    rows_apart = ((ours - theirs).abs().amax(-1) > 1e-3).float().mean()
    assert rows_apart <= (0.02 if name == needs.GPT2 else 0)


def wikitext_kl(narrow, expected):
    text = needs.shared("data/text/wikitext2_test.txt").read_text()[:8000]
    ids = narrow.tokenizer.encode(text)[:1024]
    windows = [ids[:512], ids[512:]]
    divergence = np.mean(
        [mean_kl(reference_logits(expected, w), narrow.logits(w)) for w in windows]
    )
    print(f"mean KL {divergence:.5f}")
    return divergence


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_8_bits_on_wikitext(name, expected, backend):
    """NumPy rounds activations as AVX-512 and NEON do, whichever set this CPU has."""
    assert wikitext_kl(dunnock.load(name, bits=8, backend=backend), expected) <= 0.004


def peak_and_cache(name, bits):
    """In bytes: a new process's peak memory, and its cache. It may use no network or PyTorch."""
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
        print(int(peak) * 1024, len(pool._users) * pool.page_bytes)
    """
    return map(int, subprocess.check_output([sys.executable, "-c", script]).split())


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("bits", [0, 8])
def test_a_cached_model_runs_with_no_network_no_pytorch_and_little_memory(name, model, bits):
    peak, cache = peak_and_cache(name, bits)
    weights = model.info.parameters * (1 if bits else 4 if name == needs.GPT2 else 2)
    assert peak < weights + cache + 200e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_4_bits_on_wikitext_and_in_little_memory(smollm2_folder):
    """One test, as calibrating takes most of a minute."""
    first, later = (next(peak_and_cache(needs.SMOLLM2, 4)) for _ in range(2))
    assert first < 3e9
    assert later < 250e6
    assert wikitext_kl(dunnock.load(needs.SMOLLM2, bits=4), reference(smollm2_folder)) <= 0.08


def test_prompts_get_only_what_the_tokenizer_adds(model, name):
    assert model.generate("Hello", max_tokens=0).prompt_tokens == model.tokenizer.encode("Hello")
    start = 50256 if name == needs.GPT2 else 1
    assert model.generate("", max_tokens=1).prompt_tokens == [start]
