"""How stages combine: their order, greedy decoding, masks, processors, beams and explanations."""

import math

import numpy as np
import pytest
import torch

from dunnock import DunnockError
from dunnock.decoding.results import Stage
from dunnock.decoding.stages.table import STAGES
from dunnock.options import FIELDS
from dunnock.text import open_tokenizer
from support.sampling import distribution, mask, pipeline, row, sampler, softmax

CHANCES = np.array([1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16])
EXAMPLE = np.log(CHANCES)
EVERYTHING = {
    "logit_bias": {1: 1.0},
    "processors": (lambda ids, logits: logits,),
    **dict.fromkeys(("presence_penalty", "dry", "top_n_sigma", "temperature", "muse"), 0.5),
    **dict.fromkeys(("smoothing", "tail_free", "top_p", "min_p", "typical_p", "xtc"), 0.5),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0.5),
    **dict.fromkeys(("no_repeat_ngram", "top_k", "mirostat"), 2),
}
CHANGES = "logit_bias penalties dry no_repeat_ngram processors"


def test_every_stage_is_switched_by_an_option():
    assert all(set(entry.switches or [name]) <= FIELDS.keys() for name, entry in STAGES.items())


def test_the_default_order_and_llama_cpps():
    assert " ".join(pipeline(5, **EVERYTHING).stages) == (
        f"{CHANGES} top_n_sigma temperature muse smoothing top_k tail_free top_p min_p typical_p "
        "epsilon_cutoff eta_cutoff xtc mirostat"
    )
    assert " ".join(pipeline(5, order=("llama.cpp",), **EVERYTHING).stages) == (
        f"{CHANGES} top_n_sigma top_k tail_free typical_p top_p min_p epsilon_cutoff eta_cutoff "
        "xtc temperature muse smoothing mirostat"
    )


def test_the_place_of_temperature_matters():
    options = {"temperature": 0.5, "min_p": 0.2}
    assert distribution(EXAMPLE, **options) == pytest.approx([0.8, 0.2, 0, 0, 0])
    last = distribution(EXAMPLE, order=("llama.cpp",), **options)
    assert last == pytest.approx(np.array([16, 4, 1, 0, 0]) / 21)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (("top_k", "minp"), "'minp' is not a stage. Did you mean min_p"),
        (("dynatemp",), "It is part of temperature"),
        (("top_k", "min_p", "top_k"), "has top_k twice"),
        (("llama.cpp", "top_k"), "Give it alone"),
        (("top_k", "xtc"), r"leaves out min_p, which is on \(min_p=0.1\)"),
    ],
)
def test_a_bad_order_is_refused(order, message):
    with pytest.raises(DunnockError, match=message):
        pipeline(5, order=order, top_k=3, min_p=0.1)


def test_greedy_keeps_what_changes_logits_and_notes_once_what_it_ignores(caplog):
    def without_three(ids, logits):
        return np.where(np.arange(6) == 3, -np.inf, logits)

    options = {"logit_bias": {1: -9}, "repetition_penalty": 9, "processors": (without_three,)}
    shared = pipeline(6, temperature=0, bans=[0], xtc=1, mirostat=2, top_k=3, **options)
    for seed in range(20):
        chooser = shared.sampler(seed=seed, sample=0, prompt=[2])
        assert chooser.choose(row([9, 8, 7, 6, 5, 5]), 0) == 4
    (message,) = caplog.messages
    assert message.endswith("ignores xtc, mirostat.")


def test_greedy_says_nothing_of_a_models_usual_defaults(caplog):
    pipeline(5, temperature=0, top_k=50, top_p=0.95, min_p=0.05)
    assert not caplog.messages


def test_masks_come_before_every_stage():
    options = {"top_k": 1, "bans": [0], "logit_bias": {1: -math.inf, 0: 99, 2: 99}}
    chooser = sampler(5, order=("top_k", "logit_bias"), **options)
    assert chooser.choose(row(EXAMPLE), 0, mask([1, 1, 0, 1, 1])) == 3


def test_a_wide_row_is_cut_to_the_vocabulary_and_left_unchanged():
    logits = row([1, 2, 3, 99])
    chooser = sampler(3, temperature=0, prompt=[3, 2, 3], bans=[0], repetition_penalty=2, dry=1)
    assert chooser.choose(logits, 0, np.array([-1], np.int32)) == 1
    assert logits.tolist() == [[1, 2, 3, 99]]


@pytest.mark.parametrize(
    ("options", "allowed", "message"),
    [
        ({"bans": [0], "logit_bias": {1: -math.inf}}, None, "ban_tokens leaves no token"),
        ({"bans": [0]}, mask([1, 0, 1]), "Every token that the constraint allows"),
        ({"processors": (lambda ids, logits: logits - np.inf,)}, None, "removed every token"),
    ],
)
def test_nothing_left_is_an_error_in_a_sample_and_ends_a_beam(options, allowed, message):
    logits = row([0, 0, -np.inf])
    with pytest.raises(DunnockError, match=message):
        sampler(3, **options).choose(logits, 0, allowed)
    assert sampler(3, **options).extensions(logits, 0, allowed, 2) == []


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_unsound_logits_are_an_error_even_if_masked(bad):
    with pytest.raises(DunnockError, match="NaN or infinite"):
        sampler(2, bans=[1]).choose(row([0, bad]), 0)


def test_the_ngram_ban_stands_aside_if_it_would_leave_nothing():
    assert distribution([0, 0, 0], prompt=[0, 1], bans=[2], no_repeat_ngram=1)[:2].sum() == 1


def test_a_dry_breaker_is_any_token_that_holds_the_string(gpt2_folder):
    tokenizer = open_tokenizer(gpt2_folder, 50257)

    def lowered(text, **options):
        prompt = tokenizer.encode(text)
        got = distribution(np.zeros(50257), tokenizer=tokenizer, prompt=prompt, dry=1, **options)
        return tokenizer.decode(np.flatnonzero(got < got.max()))

    assert lowered(" a): b c a): b", dry_breakers=()) == " c"
    assert lowered(" a): b c a): b") == ""
    assert lowered(" a b): a b") == ""


def test_processors_get_the_text_and_the_penalised_row():
    seen = []

    def record(ids, logits):
        seen.append((ids, logits.dtype, logits.tolist()))
        return [0, 0, 9, 99]

    options = {"repetition_penalty": 2, "temperature": 0.1, "processors": (record,)}
    chooser = sampler(4, prompt=[1], bans=[3], **options)
    assert [chooser.choose(row([4, 4, 4, 4, 4]), 0) for _ in range(4)] == [2] * 4
    assert [ids.tolist() for ids, _, _ in seen] == [[1] + [2] * n for n in range(4)]
    assert seen[1][1:] == (np.float32, [4, 2, 2, -np.inf])


def test_processors_run_in_turn_and_may_use_torch_or_make_nan_of_removed_tokens():
    processors = (lambda ids, logits: torch.from_numpy(logits) * 0, lambda ids, x: x + np.arange(3))
    got = distribution([5, 1, 3], bans=[1], processors=processors)
    assert got == pytest.approx(softmax([0, -np.inf, 2]))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None. Return the new logits: 3 numbers"),
        (np.zeros(2), r"float64 of shape \(2,\)"),
        (np.zeros((1, 3)), r"shape \(1, 3\)"),
        (np.ones(3, bool), "returned bool"),
        ([0, [1], 2], "NumPy cannot read"),
        (torch.zeros(3, requires_grad=True), "NumPy cannot read"),
        ([0, np.nan, 1], "returned nan for token 1"),
        ([0, 1, 1e300], "returned inf for token 2"),
    ],
)
def test_what_a_processor_returns_is_checked(result, message):
    with pytest.raises(DunnockError, match=message):
        distribution([0, 0, 0], processors=(lambda ids, logits: result,))


def test_a_processors_exception_shows_its_line_and_keeps_its_cause():
    def meddle(ids, logits):
        ids[0] = 2

    with pytest.raises(DunnockError, match=r"(?s)meddle failed.*line \d+\s+ids\[0\] = 2") as caught:
        distribution([0, 0, 0], prompt=[1], processors=(meddle,))
    assert isinstance(caught.value.__cause__, ValueError)


def test_extensions_are_changed_logits_less_the_models_total():
    options = {"temperature": 0, "logit_bias": {4: 0.5}, "presence_penalty": 1, "bans": [2]}
    parent, logits = sampler(5, **options), row(EXAMPLE + 7)
    child = parent.copy()
    child.observe(0)
    for _ in range(2):
        for chooser, expected in [
            (parent, {0: EXAMPLE[0], 1: EXAMPLE[1], 4: EXAMPLE[4] + 0.5}),
            (child, {1: EXAMPLE[1], 0: EXAMPLE[0] - 1, 4: EXAMPLE[4] + 0.5}),
        ]:
            got = dict(chooser.extensions(logits, 0, mask([1, 1, 1, 0, 1]), 16))
            assert list(got) == list(expected)
            assert got == pytest.approx(expected, abs=1e-6)
    assert len(parent.extensions(logits, 0, None, 2)) == 2


def test_a_step_is_explained():
    options = {"temperature": 0.5, "top_k": 2, "bans": [0], "explain": True}
    chooser = sampler(5, **options)
    token = chooser.choose(row(EXAMPLE + 3), 0, mask([1, 1, 0, 1, 1]))
    chooser.candidates.reset(row(np.zeros(5)), 0)
    step = chooser.explained(token)
    left = {"bans": 4, "constraint": 3, "temperature": 3, "top_k": 2}
    assert step.stages == [Stage(*each) for each in left.items()]
    tokens, texts, logprobs, chances, removers = zip(*step.alternatives, strict=True)
    assert (tokens, texts) == ((0, 1, 2, 3, 4), tuple("\0\1\2\3\4"))
    assert logprobs == pytest.approx(EXAMPLE, abs=1e-6)
    assert chances == pytest.approx([0, 16 / 17, 0, 1 / 17, 0], abs=1e-6)
    assert removers == ("bans", None, "constraint", None, "top_k")
    assert step.chosen == step.alternatives[token]


def test_greedy_and_beam_steps_are_explained():
    chooser = sampler(5, temperature=0, explain=True, logprobs=2)
    step = chooser.explained(chooser.choose(row(EXAMPLE), 0))
    assert step.stages == [Stage("greedy", 1)]
    assert [each[3:] for each in step.alternatives] == [(1, None), (0, "greedy")]
    chooser.extensions(row(EXAMPLE), 0, None, 1)
    assert chooser.explained(2).chosen[3:] == (pytest.approx(1 / 8), None)


@pytest.mark.parametrize(
    "options",
    [{}, {"xtc": 0.5, "dry": 0.8, "order": "llama.cpp"}, {"mirostat": 2}, {"dynatemp": (0.5, 2)}],
)
def test_neither_explaining_nor_neighbours_change_a_text(tiny, options):
    options = {"seed": 3, "max_tokens": 30, "ignore_eos": True, **options}
    explained = tiny.generate("Hello", explain=True, logprobs=2, **options)
    assert [step.chosen.token for step in explained.steps] == explained.tokens
    assert tiny.batch(["Hello", "there"], **options)[0].tokens == explained.tokens
