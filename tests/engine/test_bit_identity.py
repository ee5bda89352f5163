"""One seed, one text: a sequence's logits do not depend on how it came to be computed."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dunnock
from dunnock.cli.main import main
from dunnock.store import open_stored
from support import originals
from support.models import random_ids, save_random
from support.steps import feeding, finish

# Wide enough that every kind of op is shared between threads, and odd in every size.
CONFIG = {"hidden_size": 150, "intermediate_size": 410, "head_dim": 26, "vocab_size": 509}
FORMATS = {
    "float32": ("qwen3", "float32", 0),
    "float16": ("mistral", "float16", 0),
    "bfloat16": ("qwen2", "bfloat16", 0),
    "int8": ("mistral", "bfloat16", 8),
}
IDS = random_ids(130, 509)


def save_ternary(folder):
    sizes = (2, 152, 410, 509, 256)
    original = originals.Original(originals.bitnet, variant="A", exported=True, sizes=sizes)
    return originals.save_base3(original, folder / "bitnet.bin")


def save_at_4_bits(folder):
    """A pack, so that it is calibrated once. Its head has two passes."""
    save_random(folder, "qwen3", dtype="bfloat16", **CONFIG)
    path = folder / "model.dunnock"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dunnock.quantise.int4._FEWEST_HEAD_ROWS", 1)
        patch.setattr("dunnock.loading.calibration._TOKENS", 512)
        main(["pack", str(folder), "--tokenizer", "bytes", "--bits", "4", "-o", str(path)])
    assert open_stored(path).plan.rescores
    return path


@pytest.fixture(scope="module", params=[*FORMATS, "int4", "ternary"])
def load(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "int4":
        return functools.partial(dunnock.load, save_at_4_bits(folder))
    if request.param == "ternary":
        table = originals.save_meta(folder / "table.pkl", list(map(chr, range(509))))
        return functools.partial(dunnock.load, save_ternary(folder), table, settings={"n_head": 2})
    model_type, dtype, bits = FORMATS[request.param]
    save_random(folder, model_type, dtype=dtype, sliding_window=45, **CONFIG)
    return functools.partial(dunnock.load, folder, "bytes", bits=bits)


def test_logits_are_bit_identical(isa, load):
    expected = {}
    finish(load(threads=1)._speaker.scheduler, [feeding(IDS, [], len(IDS), expected)])

    @settings(max_examples=6 if "emulated" in isa else 30)
    @given(
        threads=st.integers(1, 5),
        chunk=st.sampled_from([1, 2, 7, 32, 33, 256]),
        cuts=st.sets(st.integers(1, len(IDS)), max_size=6),
        wanted=st.sampled_from([1, 3, 200]),
        warm=st.integers(0, len(IDS)),
        neighbours=st.lists(st.tuples(st.integers(0, 100), st.integers(1, 20)), max_size=4),
    )
    def check(threads, chunk, cuts, wanted, warm, neighbours):
        scheduler = load(threads=threads)._speaker.scheduler
        scheduler.chunk_tokens = chunk
        finish(scheduler, [feeding([*IDS[:warm], 9], [], 1, {})])
        results = {}
        jobs = [
            feeding(IDS[:shared] + random_ids(own, seed=own), [1], 2, {})
            for shared, own in neighbours
        ]
        jobs.insert(len(jobs) // 2, feeding(IDS, cuts, wanted, results))
        finish(scheduler, jobs)
        assert len(IDS) - 1 in results
        for position, row in results.items():
            assert row.tobytes() == expected[position].tobytes(), position
        assert scheduler.pool.in_use == 0

    check()


def test_a_seeded_request_gives_one_text(load):
    def text(model, others=0):
        prompts = [IDS[:70], *(random_ids(5 + 9 * n, seed=n) for n in range(others))]
        completion = model.batch(prompts, seed=5, max_tokens=120)[0]
        return completion.tokens, completion.score

    model = load(threads=2)
    assert text(load(threads=1)) == text(model) == text(model) == text(model, 7)
    assert np.unique(text(model)[0]).size > 20
