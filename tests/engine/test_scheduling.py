"""The cache and the loop, seen through a model and the steps that reach its back end."""

import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import dunnock
from support.models import random_ids, reference_greedy
from support.steps import recorded_steps

LONG = random_ids(100)


def pool(model):
    return model._speaker.scheduler.pool


def with_pages(folder, pages):
    page_bytes = pool(dunnock.load(folder, "bytes")).page_bytes
    return dunnock.load(folder, "bytes", cache_mb=(pages + 0.5) * page_bytes / 2**20)


def test_a_prompt_reuses_the_whole_pages_that_it_shares(tiny):
    steps = recorded_steps(tiny)
    for prompt in (LONG, LONG, LONG[:96], [*LONG[:70], 1], [1, *LONG[1:]]):
        tiny.generate(prompt, max_tokens=1)
    assert steps == [[(0, 100)], [(96, 4)], [(64, 32)], [(64, 7)], [(0, 100)]]


def test_generated_text_is_reused_too(tiny):
    first = tiny.generate(LONG[:20], max_tokens=50)
    steps = recorded_steps(tiny)
    tiny.generate(LONG[:20] + first.tokens, max_tokens=1)
    assert steps == [[(64, 6)]]


def test_samples_share_one_prefill_and_then_step_together(tiny):
    steps = recorded_steps(tiny, lambda _: used.append(pool(tiny).in_use))
    used = []
    tiny.candidates(LONG, samples=4, max_tokens=3)
    assert steps == [[(0, 100)], [(100, 1)] * 4, [(101, 1)] * 4]
    assert used == [4, 7, 7]


def test_a_long_prompt_is_chunked_while_others_decode(tiny):
    tiny._speaker.scheduler.chunk_tokens = 40
    steps = recorded_steps(tiny)
    running = iter(tiny.submit("a", max_tokens=9, ban_tokens=range(128, 256)))
    next(running)
    tiny.generate(LONG, max_tokens=2)
    assert steps[1:] == [
        [(1, 1), (0, 40)],
        [(2, 1), (40, 40)],
        [(3, 1), (80, 20)],
        [(4, 1), (100, 1)],
    ]


def test_a_small_cache_queues_requests_and_changes_no_text(tiny, tiny_folder):
    small = with_pages(tiny_folder, 5)
    prompts = [random_ids(20 + 7 * n, seed=n) for n in range(12)]
    for options in ({"max_tokens": 30}, {"max_tokens": 10, "samples": 5}):
        for got, wanted in zip(
            *(m.batch(prompts, seed=1, **options) for m in (small, tiny)), strict=True
        ):
            assert got.tokens == wanted.tokens
    assert len(pool(small)._users) == 5
    assert pool(small).in_use == 0


def test_a_request_that_can_never_fit_is_refused(tiny_folder):
    small = with_pages(tiny_folder, 2)
    assert len(small.generate(LONG[:40], max_tokens=25).tokens) == 25
    with pytest.raises(dunnock.DunnockError, match=r"64 tokens.*cache_mb"):
        small.submit(LONG[:40], max_tokens=26)
    with pytest.raises(dunnock.DunnockError, match="cache_mb"):
        small.logits(LONG)


def test_idle_pages_do_not_grow_without_end(tiny):
    pool(tiny)._idle_limit = 6
    for seed in range(30):
        tiny.generate(random_ids(100, seed=seed), max_tokens=1)
    assert len(pool(tiny)._users) <= 6 + 4


def test_more_samples_and_prompts_than_fit_in_a_step(tiny):
    steps = recorded_steps(tiny)
    options = {"seed": 3, "max_tokens": 12, "stop_tokens": range(20)}
    many = tiny.candidates("abc", samples=150, **options)
    assert [each.tokens for each in many[:3]] == [
        each.tokens for each in tiny.candidates("abc", samples=3, **options)
    ]
    assert len({tuple(each.tokens) for each in many}) > 100
    batch = tiny.batch(["abc"] * 150, **options)
    assert batch[149].tokens == tiny.generate("abc", **options | {"seed": 152}).tokens
    assert [each.seed for each in batch] == list(range(3, 153))
    assert max(map(len, steps)) == 64


def test_cancelling_keeps_the_text_so_far_and_frees_the_pages(tiny):
    options = {"seed": 0, "max_tokens": 100, "ban_tokens": range(128, 256)}
    whole = tiny.generate("abc", **options)
    request, waiting = tiny.submit("abc", **options), tiny.submit("abc", **options)
    waiting.cancel()
    chunks = iter(request)
    shown = "".join(next(chunks).text for _ in range(5))
    request.cancel()
    assert pool(tiny).in_use == 0
    assert list(chunks) == []
    result = request.result()
    assert (result.finish_reason, result.text, result.tokens) == (
        "cancelled",
        shown,
        whole.tokens[:5],
    )
    assert (waiting.result().finish_reason, waiting.result().tokens) == ("cancelled", [])


def test_overlapping_streams_and_one_that_is_dropped(tiny):
    alone = [tiny.generate(prompt, seed=1, max_tokens=60).text for prompt in "ab"]
    first, second, dropped = (tiny.stream(prompt, seed=1, max_tokens=60) for prompt in "abc")
    starts = [next(first).text, next(second).text, next(dropped).text]
    del dropped
    gc.collect()
    assert pool(tiny).in_use == 2
    assert [
        start + "".join(c.text for c in rest)
        for start, rest in zip(starts, (first, second), strict=False)
    ] == alone


def test_ctrl_c_ends_its_own_request_within_a_step_and_no_other(tiny):
    expected = tiny.generate("other", seed=2, max_tokens=30).tokens

    def interrupt(number):
        if number == 4:
            raise KeyboardInterrupt

    steps = recorded_steps(tiny, interrupt)
    other = tiny.submit("other", seed=2, max_tokens=30)
    with pytest.raises(KeyboardInterrupt):
        tiny.generate("mine", max_tokens=10**9)
    assert len(steps) == 4
    assert other.result().tokens == expected
    assert pool(tiny).in_use == 0


def test_many_threads_share_one_model(tiny):
    def work(seed):
        if seed % 3 == 0:
            return tiny.logits(random_ids(40, seed=seed)).tobytes()
        if seed % 3 == 1:
            return "".join(chunk.text for chunk in tiny.stream("ab", seed=seed, max_tokens=40))
        return tiny.generate(LONG[:seed], seed=seed, max_tokens=40).tokens

    expected = [work(seed) for seed in range(90)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(90), timeout=60)) == expected
    assert pool(tiny).in_use == 0


def test_a_short_request_does_not_wait_for_an_endless_one(tiny):
    endless = tiny.submit("a", max_tokens=10**9)
    driver = threading.Thread(target=endless.result, daemon=True)
    driver.start()
    assert len(tiny.generate("b", max_tokens=5).tokens) == 5
    endless.cancel()
    driver.join(60)
    assert not driver.is_alive()
    assert endless.result().finish_reason == "cancelled"


@pytest.fixture
def window_64(tiny_folder):
    return dunnock.load(tiny_folder, "bytes", settings={"context": 64})


@pytest.mark.parametrize("length", [63, 64, 65])
def test_crop_equals_recomputing_the_last_window(window_64, tiny_reference, length):
    got = window_64.generate(LONG[:length], temperature=0, max_tokens=40, overflow="crop")
    assert got.tokens == reference_greedy(tiny_reference, LONG[:length], 40, context=64)


@pytest.mark.parametrize("length", [63, 64, 65])
def test_slide_restarts_from_half_a_window_and_says_so_once(window_64, caplog, length):
    got = window_64.candidates(LONG[:length], temperature=0, max_tokens=500, samples=2)
    window, expected = LONG[:length], []
    for _ in range(500):
        window = window if len(window) <= 64 else window[-32:]
        expected.append(int(window_64.logits(window)[-1].argmax()))
        window = [*window, expected[-1]]
    assert [each.tokens for each in got] == [expected] * 2
    (record,) = caplog.records
    assert "64" in record.message
    assert "32" in record.message


def test_stop_ends_at_the_context_and_refuses_a_longer_prompt(window_64):
    for length, wanted, count, reason in [
        (60, 4, 4, "length"),
        (63, 500, 1, "context"),
        (64, 500, 0, "context"),
    ]:
        got = window_64.generate(LONG[:length], max_tokens=wanted, overflow="stop")
        assert (len(got.tokens), got.finish_reason) == (count, reason)
    with pytest.raises(dunnock.DunnockError, match=r"65 tokens.*64"):
        window_64.generate(LONG[:65], overflow="stop")


def test_samples_of_one_token_need_no_page_of_their_own(tiny_folder):
    samples = with_pages(tiny_folder, 1).candidates([5] * 32, samples=2, max_tokens=1)
    assert [(len(each.tokens), each.finish_reason) for each in samples] == [(1, "length")] * 2


def test_ctrl_c_at_any_point_of_a_step_loses_no_page_and_no_other_request(tiny):
    expected = tiny.generate("other", seed=2, max_tokens=40).tokens
    for moment in range(1, 400, 3):
        countdown = moment

        def on_call(frame, event, argument):
            nonlocal countdown
            if "engine" in frame.f_code.co_filename and (countdown := countdown - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        other = tiny.submit("other", seed=2, max_tokens=40)
        sys.setprofile(on_call)
        try:
            with pytest.raises(KeyboardInterrupt):
                tiny.candidates(LONG[:31], samples=2, max_tokens=50)
        finally:
            sys.setprofile(None)
        assert other.result().tokens == expected
        assert pool(tiny).in_use == 0
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_python_exits_cleanly_while_a_daemon_thread_generates(tiny_folder):
    script = f"""if True:
        import threading, time, dunnock
        model = dunnock.load({str(tiny_folder)!r}, "bytes")
        threading.Thread(target=lambda: model.generate("a", max_tokens=10**9), daemon=True).start()
        time.sleep(0.2)
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=60, check=False).returncode == 0


def test_a_batch_keeps_no_old_logits(tiny_folder):
    model = dunnock.load(tiny_folder, "bytes", backend="numpy")
    scheduler, seen, alive = model._speaker.scheduler, [], []
    scheduler.chunk_tokens = 4  # so that each prompt ends in a step of its own
    run = scheduler._run

    def watched(*step):
        alive.append(sum(each() is not None for each in seen))
        outputs = run(*step)
        seen.append(weakref.ref(outputs["logits"]))
        return outputs

    scheduler._run = watched
    model.batch(["abcd"] * 10, max_tokens=12)
    assert max(alive) <= 2


def test_a_dropped_model_is_freed_at_once(tiny_folder):
    gc.disable()
    try:
        model = dunnock.load(tiny_folder, "bytes")
        model.generate("a", max_tokens=3)
        model.logits([1])
        next(model.stream("a"))
        scheduler = weakref.ref(model._speaker.scheduler)
        del model
        assert scheduler() is None
    finally:
        gc.enable()
