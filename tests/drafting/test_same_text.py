"""Whatever the drafter, the model and the options, a draft changes nothing but the time."""

import dataclasses
import random

import numpy as np
import pytest

import dunnock
from dunnock.loading.assembly import started
from dunnock.loading.finding import find, locate_weights
from dunnock.loading.identity import Found
from dunnock.loading.runtime import checked_runtime
from dunnock.loading.source import checked_source
from support.drafting import (
    assert_nothing_is_held,
    counts,
    found_in,
    guest_of,
    save_blurred,
    train_head,
)
from support.models import random_ids, save_random
from support.recurrent import recurrent_plan, running
from support.steps import recorded_steps

CONTEXT = 70  # two pages and a part
LETTERS = b"abcd ,"
# With so few tokens, even a random model repeats itself, and lookup is often right.
FEW = {"ban_tokens": [token for token in range(256) if token not in LETTERS]}
GRAMMAR = 'root ::= (word (", " | " and " | " ")){30}\nword ::= [a-d]{1,4}'
SCHEMA = {"type": "array", "minItems": 9, "items": {"enum": ["ab", "abcd", "cd", 12, None]}}


def favour_a(ids, logits):
    return logits + (np.arange(256) == ord("a")) * (len(ids) % 3)


CASES = {
    "greedy": {"temperature": 0},
    "default": {},
    "whole vocabulary": {"ban_tokens": None, "top_k": 0, "temperature": 0.4},
    "stop strings": {"stop": ["dab", "b, "]},
    "stop tokens": {"stop_tokens": [ord(",")], "logit_bias": {ord(","): -1.5}},
    "penalties": {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "penalty_window": 9},
    "repeats": {"dry": 0.5, "no_repeat_ngram": 7, "presence_penalty": 0.5},
    "truncations": {"top_p": 0.9, "min_p": 0.05, "typical_p": 0.9, "tail_free": 0.99},
    "xtc": {"xtc": 0.5, "eta_cutoff": 0.01, "epsilon_cutoff": 0.01, "top_n_sigma": 2},
    "shaping": {"dynatemp": (0.3, 1.2), "smoothing": 0.3, "muse": 0.7, "muse_ramp": 20},
    "mirostat 1": {"mirostat": 1, "mirostat_tau": 1, "mirostat_eta": 0.5},
    "mirostat 2": {"mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0.5},
    "processors": {"processors": [favour_a]},
    "explain": {"explain": True},
    "grammar": {"grammar": GRAMMAR, "ban_tokens": None},
    "regex": {"regex": "([ab]{2,5} then [cd]{1,3}, ){3}", "ban_tokens": None, "heal": True},
    "schema": {"json_schema": SCHEMA, "ban_tokens": None},
    "slide": {"overflow": "slide", "max_tokens": 130},
    "crop": {"overflow": "crop", "max_tokens": 45},
    "end of the context": {"overflow": "stop", "max_tokens": 200},
}


def load(folder, context=CONTEXT, two_way=False, **runtime):
    source = checked_source(folder, "bytes", None, {"context": context}, False)
    runtime = checked_runtime("native", threads=1, **runtime)
    found = find(source, locate_weights(source), runtime)
    identity = dataclasses.replace(found.identity, two_way=two_way)
    return dunnock.Model(started(dataclasses.replace(found, identity=identity), runtime))


@pytest.fixture(scope="module")
def pairs(tiny_folder, tmp_path_factory):
    """Models, each with a drafter that is right only some of the time."""
    blurred = save_blurred(tiny_folder, tmp_path_factory.mktemp("blurred"), 0.1)
    # With so many rows, a 4-bit head rescores an allowed token only if it is told the constraint.
    save_random(wide := tmp_path_factory.mktemp("wide"), vocab_size=8192)
    plain = load(tiny_folder)
    recurrent, hybrid = (running(plain, recurrent_plan(n), CONTEXT, threads=1) for n in (0, 1))
    heads, of_plain = tmp_path_factory.mktemp("heads"), found_in(tiny_folder, context=CONTEXT)
    train_head(of_plain, heads / "plain", 90)
    identity = dataclasses.replace(of_plain.identity, fingerprint="")
    train_head(Found(identity, recurrent_plan(True)), heads / "hybrid", 12)
    found = {
        "a head": (plain, str(heads / "plain")),
        "a head, 4 bits and two-way": (load(tiny_folder, 70, True, bits=4), str(heads / "plain")),
        "hybrid, by a head": (hybrid, str(heads / "hybrid")),
        "lookup": (plain, "lookup"),
        "self": (plain, "self"),
        "a path": (plain, blurred),
        "a shorter context": (plain, load(blurred, 24)),
        "a recurrent drafter": (plain, hybrid),
        "4 bits": (load(wide, bits=4), load(wide)),
        "two-way": (load(tiny_folder, two_way=True), load(blurred, two_way=True)),
        "recurrent, by lookup": (recurrent, "lookup"),
        "recurrent, by another": (recurrent, hybrid),
        "hybrid, by itself": (hybrid, running(plain, recurrent_plan(True), 20, bits=8, threads=1)),
    }
    assert found["4 bits"][0]._speaker.scheduler.rescores
    return {
        name: (model, str(draft) if draft is blurred else draft)
        for name, (model, draft) in found.items()
    }


def outcomes(model, prompts, options):
    """Everything that a caller sees but the timing, and the completions themselves."""
    requests = [model.submit(prompt, **options) for prompt in prompts]
    chunks = [sorted(request, key=lambda chunk: chunk.sample) for request in requests]
    completions = [each for request in requests for each in request.candidates()]
    return [chunks, [dataclasses.replace(each, timing=None) for each in completions]], completions


def some_prompts(chance, count):
    lengths = [chance.choice([1, 2, 9, 30, 31, 32, 33, 62, CONTEXT - 1]) for _ in range(count)]
    return [chance.choices(LETTERS, k=length) for length in lengths]


def checked_counts(model, draft, case, chance):
    options = FEW | {"max_tokens": chance.randint(20, 45), "seed": chance.getrandbits(32)} | case
    options |= {"samples": chance.choice([1, 1, 3]), "logprobs": chance.choice([None, 2])}
    prompts = some_prompts(chance, chance.choice([1, 2]))
    length = chance.choice([None, 1, 2, 4, 9])
    # The draft goes first, so that a page which it spoiled would be reused.
    drafted, completions = outcomes(
        model, prompts, options | {"draft": draft, "draft_tokens": length}
    )
    plain, _ = outcomes(model, prompts, options)
    assert drafted == plain
    assert_nothing_is_held(model, draft)
    # What adapts depends on the clock, and no assertion may.
    return counts(completions) * bool(length)


@pytest.mark.parametrize("case", CASES)
def test_under_each_option(pairs, case):
    chance = random.Random(case)
    drafted, accepted = sum(checked_counts(*pair, CASES[case], chance) for pair in pairs.values())
    assert drafted - 20 > accepted > 20


def test_each_drafter_is_both_right_and_wrong(pairs):
    for name, (model, draft) in pairs.items():
        prompts = some_prompts(random.Random(0), 3)
        options = FEW | {"seed": 1, "max_tokens": 90}
        found, completions = outcomes(model, prompts, options | {"draft": draft, "draft_tokens": 3})
        assert found == outcomes(model, prompts, options)[0]
        drafted, accepted = counts(completions)
        assert drafted > accepted > 20, name


@pytest.mark.parametrize("case", [name for name in CASES if name != "processors"])
def test_a_drafter_with_the_same_logits_is_never_wrong(pairs, case):
    """So it has the sample's noise, stages, constraint and window."""
    for name in ("lookup", "4 bits", "two-way", "hybrid, by itself"):
        model, _ = pairs[name]
        options = FEW | {"max_tokens": 40, "seed": 2, "samples": 2} | CASES[case]
        for each in model.candidates("ab, cd a", draft=model, draft_tokens=5, **options):
            drafted, accepted = counts([each])
            # Only a token that ends the text is lost, and any after it.
            assert drafted - accepted <= {"stop strings": 5, "regex": 1}.get(case, 0), name
            assert accepted >= min(len(each.tokens), CONTEXT - 8) // 2 - 1, name


def test_a_processor_sees_only_the_real_text(pairs):
    def run(**options):
        seen = []
        processor = lambda ids, logits: seen.append(ids.tolist()) or logits  # noqa: E731
        return seen, model.generate("ab", seed=1, max_tokens=30, processors=processor, **options)

    model, draft = pairs["a path"]
    seen, completion = run(draft=draft, draft_tokens=4)
    assert seen == run()[0]
    assert completion.timing.drafted > completion.timing.accepted > 0


def test_no_later_prompt_finds_a_page_that_a_wrong_draft_filled(tiny_folder, pairs):
    model, fresh = load(tiny_folder), load(tiny_folder)
    _, draft = pairs["a recurrent drafter"]
    first = model.generate(random_ids(20), seed=0, max_tokens=49, draft=draft, draft_tokens=20)
    assert first.timing.accepted < first.timing.drafted // 10
    text, steps = first.prompt_tokens + first.tokens, recorded_steps(model)
    assert (
        model.generate(text, seed=0, max_tokens=1).score
        == fresh.generate(text, seed=0, max_tokens=1).score
    )
    assert steps == [[(64, 5)]]


def test_a_batch_shares_each_step_of_the_drafter_and_of_the_model(tiny_folder):
    model, sizes = load(tiny_folder), []
    steps, guest = recorded_steps(model), guest_of(model, model)
    run = guest.run
    guest.run = lambda spans: sizes.append(len(spans)) or run(spans)
    plain = model.submit("plain", max_tokens=3)
    model.batch(["a", "b"], samples=2, max_tokens=9, draft=model, draft_tokens=3)
    assert sizes == [4] * 6
    assert [[length for _, length in step] for step in steps[1:]] == [[1, 4, 4, 4, 4]] * 2
    assert plain.result().timing.drafted == 0


def test_others_decode_while_a_drafter_reads_a_long_prompt(tiny_folder):
    model, order = load(tiny_folder), []
    model._speaker.scheduler.chunk_tokens = 10
    recorded_steps(model, lambda _: order.append("m"))
    guest = guest_of(model, model)
    run = guest.run
    guest.run = lambda spans: order.append("d") or run(spans)
    model.submit("a", max_tokens=60)
    model.generate(random_ids(40), max_tokens=3, draft=model, draft_tokens=1)
    assert "".join(order).lstrip("m") == "dm" * 5


def test_a_draft_does_not_wait_for_an_earlier_request_that_fills_each_step(tiny_folder):
    model = load(tiny_folder)
    model._speaker.scheduler.chunk_tokens = CONTEXT // 2
    cropping = model.submit(random_ids(CONTEXT - 3), max_tokens=200, overflow="crop")
    steps = recorded_steps(model)
    completion = model.generate("a", max_tokens=41, draft=model, draft_tokens=3)
    cropping.cancel()
    assert (completion.timing.accepted, len(steps)) == (30, 11)


@pytest.mark.parametrize("hybrid", [None, False, True])
def test_a_small_cache_changes_no_text(tiny_folder, pairs, hybrid):
    large, draft = pairs[
        {None: "a path", False: "recurrent, by another", True: "hybrid, by itself"}[hybrid]
    ]
    scheduler = large._speaker.scheduler
    megabytes = (5.5 * scheduler.pool.page_bytes + 6.5 * scheduler.slots.slot_bytes) / 2**20
    if hybrid is None:
        small = load(tiny_folder, cache_mb=megabytes)
    else:
        small = running(large, recurrent_plan(hybrid), CONTEXT, threads=1, cache_mb=megabytes)
    prompts, options = (
        some_prompts(random.Random(1), 3),
        FEW | {"seed": 1, "samples": 4, "max_tokens": 25, "overflow": "stop"},
    )
    found, completions = outcomes(small, prompts, options | {"draft": draft, "draft_tokens": 3})
    assert found == outcomes(large, prompts, options)[0]
    assert counts(completions)[1] > 20
    assert_nothing_is_held(small, draft)
    for owner in (small._speaker.scheduler, guest_of(small, draft)):
        assert len(owner.pool._users) <= owner.pool.limit
        assert owner.slots._made <= owner.slots.limit or not owner.slots.slot_bytes


@pytest.mark.parametrize("name", ["a path", "hybrid, by itself"])
def test_cancelling_or_failing_at_any_step_frees_both_caches(pairs, name):
    model, draft = pairs[name]
    options = {"seed": 0, "max_tokens": 30, "samples": 2, "draft": draft, "draft_tokens": 3}
    scheduler, whole = model._speaker.scheduler, model.candidates("ab", **options)
    for steps in range(1, 10):
        request, countdown = model.submit("ab", **options), iter(range(steps, -1, -1))
        scheduler.drive(lambda countdown=countdown: not next(countdown, 0))
        request.cancel()
        assert_nothing_is_held(model, draft)
        for part, each in zip(request.candidates(), whole, strict=True):
            assert (part.finish_reason, part.tokens) == (
                "cancelled",
                each.tokens[: len(part.tokens)],
            )

        def fail(ids, logits, steps=steps):
            return logits if len(ids) < 2 + steps else None

        with pytest.raises(dunnock.DunnockError, match="processors"):
            model.generate("ab", processors=fail, **options)
        assert_nothing_is_held(model, draft)
