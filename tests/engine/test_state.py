"""Models with recurrent state, alone and beside a paged cache."""

import functools
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dunnock
from support.models import random_ids
from support.recurrent import recurrent_plan, running
from support.steps import feeding, finish, recorded_steps

IDS = random_ids(70)


@pytest.fixture(scope="module")
def load_plan(tiny_folder):
    return functools.partial(running, dunnock.load(tiny_folder, "bytes"))


@pytest.fixture(params=[False, True], ids=["recurrent", "hybrid"])
def load(request, load_plan):
    return functools.partial(load_plan, recurrent_plan(request.param))


def test_the_back_ends_agree(load):
    native, oracle = load(), load(backend="numpy")
    expected = oracle.logits(IDS)
    np.testing.assert_allclose(native.logits(IDS), expected, atol=1e-4)
    assert 1e-4 < np.abs(load(bits=8).logits(IDS) - expected).mean() < 0.03
    samples = [m.candidates(IDS[:9], samples=3, seed=1, max_tokens=9) for m in (native, oracle)]
    assert [each.tokens for each in samples[0]] == [each.tokens for each in samples[1]]


@pytest.mark.parametrize("bits", [0, 8])
def test_logits_are_bit_identical(isa, load_plan, bits):
    @functools.cache
    def scheduler_with(threads):
        return load_plan(recurrent_plan(True), bits=bits, threads=threads)._speaker.scheduler

    expected = {}
    finish(scheduler_with(1), [feeding(IDS, [], len(IDS), expected)])

    @settings(max_examples=3 if "emulated" in isa else 15)
    @given(
        threads=st.sampled_from([1, 3]),
        chunk=st.sampled_from([1, 7, 33, 256]),
        cuts=st.sets(st.integers(1, len(IDS)), max_size=5),
        wanted=st.sampled_from([1, 3, 200]),
        neighbours=st.lists(st.integers(1, 80), max_size=3),
    )
    def check(threads, chunk, cuts, wanted, neighbours):
        scheduler, results = scheduler_with(threads), {}
        scheduler.chunk_tokens = chunk
        jobs = [feeding(random_ids(length, seed=length), [1], 2, {}) for length in neighbours]
        jobs.insert(len(jobs) // 2, feeding(IDS, cuts, wanted, results))
        finish(scheduler, jobs)
        assert len(IDS) - 1 in results
        for position, row in results.items():
            assert row.tobytes() == expected[position].tobytes(), position
        assert scheduler.pool.in_use == scheduler.slots.in_use == 0

    check()


def test_samples_fork_one_prefill_and_no_prefix_is_reused(load):
    model = load()
    steps = recorded_steps(model)
    for _ in range(2):
        samples = model.candidates(IDS, samples=3, seed=0, max_tokens=3)
    assert steps == [[(0, 70)], [(70, 1)] * 3, [(71, 1)] * 3] * 2
    for sample in samples:
        assert sum(model.score(sample.tokens, IDS).logprobs) == pytest.approx(sample.score, 1e-5)


@pytest.mark.parametrize(("overflow", "kept"), [("crop", 16), ("slide", 8)])
def test_a_restarted_window_forgets_its_state(load, overflow, kept):
    model = load(context=16)
    window, expected = IDS[:14], []
    for _ in range(30):
        window = window if len(window) <= 16 else window[-kept:]
        expected.append(int(model.logits(window)[-1].argmax()))
        window = [*window, expected[-1]]
    got = model.candidates(IDS[:14], temperature=0, max_tokens=30, samples=2, overflow=overflow)
    assert [each.tokens for each in got] == [expected] * 2


def test_cache_mb_limits_slots_and_state_alone_takes_no_pages(load_plan):
    whole = recurrent_plan(False)

    def with_slots(count):
        return load_plan(whole, cache_mb=count * whole.layout.slot_bytes / 2**20)

    def texts(model):
        many = model.candidates("ab", samples=7, seed=1, max_tokens=40, stop_tokens=range(9))
        return [each.tokens for each in many + model.batch(["a", "bc"] * 3, seed=1, max_tokens=9)]

    small = with_slots(3.5)
    assert texts(small) == texts(load_plan(whole))
    scheduler = small._speaker.scheduler
    assert (scheduler.slots._made, scheduler.slots.in_use, scheduler.pool._users) == (3, 0, [])
    assert next(with_slots(1.5).stream("a", max_tokens=2**23, seed=0)).tokens
    with pytest.raises(dunnock.DunnockError, match=r"2 copies.*cache_mb"):
        with_slots(1.5).generate("a", samples=2)
    with pytest.raises(dunnock.DunnockError, match="cache_mb"):
        with_slots(0.5)


def test_ctrl_c_in_a_step_leaves_other_states_sound(load):
    model = load()
    expected = model.generate("other", seed=2, max_tokens=20).tokens
    recorded_steps(model, lambda number: number == 4 and signal.raise_signal(signal.SIGINT))
    other = model.submit("other", seed=2, max_tokens=20)
    with pytest.raises(KeyboardInterrupt):
        model.generate("mine", max_tokens=1000, samples=2)
    assert other.result().tokens == expected
    assert model._speaker.scheduler.slots.in_use == 0


def test_a_step_that_is_cut_short_is_never_run_again(load):
    def leave(number):
        if number == 4:
            raise SystemExit

    model = load()
    recorded_steps(model, leave)
    other = model.submit("other", max_tokens=20)
    with pytest.raises(SystemExit):
        model.generate("mine", max_tokens=20)
    with pytest.raises(dunnock.DunnockError, match="interrupted"):
        other.result()
    assert model._speaker.scheduler.slots.in_use == 0


def test_a_two_way_prefix_is_refused(load):
    with pytest.raises(dunnock.DunnockError, match="left to right"):
        load().logits(IDS, prefix=2)
