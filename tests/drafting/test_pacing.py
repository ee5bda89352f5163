"""The length of a draft, on a machine whose clock only steps advance, by a known rule."""

import itertools
import random

import pytest

import dunnock
from dunnock.decoding.drafting.speculation import Speculation
from dunnock.engine.costs import StepCosts
from support.drafting import counts, guest_of, save_blurred
from support.models import random_ids, save_recital
from support.recurrent import recurrent_plan, running

TEXT = {"seed": 0, "max_tokens": 150, "top_k": 0, "temperature": 1}


def by_memory(rows):
    return max(1 + 0.04 * (rows - 1), 0.2 * rows)


def by_arithmetic(rows):
    return 0.1 + 0.9 * rows


class Machine:
    def __init__(self, model, draft, step=by_memory, guess=0.2):
        self.model, self.draft, self.step, self.guess = model, draft, step, guess
        self.stalls = itertools.repeat(0)
        self.now = self.work = 0
        scheduler = model._speaker.scheduler
        scheduler.clock = lambda: self.now
        scheduler._run = self._charged(scheduler._run, lambda rows: self.step(rows))
        if draft != "lookup":
            guest = guest_of(model, draft)
            guest.run = self._charged(guest.run, lambda rows: self.guess * (0.8 + 0.2 * rows))

    def _charged(self, run, cost):
        def charged(*arguments):
            seconds = cost(sum(len(span[0]) for span in arguments[-1]))
            self.work += seconds
            self.now += seconds + next(self.stalls)
            return run(*arguments)

        return charged

    def speed_up(self, prompts=("Once upon",), **options):
        works = []
        for draft in (None, self.draft):
            before = self.work
            self.completions = self.model.batch(prompts, draft=draft, **TEXT | options)
            works.append(self.work - before)
        return works[0] / works[1]


@pytest.fixture
def model(tiny_folder):
    return dunnock.load(tiny_folder, "bytes", threads=1, settings={"context": 1024})


@pytest.fixture
def blurred(tiny_folder, tmp_path):
    def load(noise):
        folder = save_blurred(tiny_folder, tmp_path / str(noise), noise)
        return dunnock.load(folder, "bytes", settings={"context": 1024})

    return load


@pytest.mark.parametrize(("noise", "guess"), [(0.02, 0.05), (0.03, 0.25), (0.1, 0.1)])
def test_it_does_about_as_well_as_the_best_fixed_length(model, blurred, noise, guess):
    machine = Machine(model, blurred(noise), guess=guess)
    adapted, fixed = machine.speed_up(), []
    for length in (1, 2, 4, 8):
        before = machine.work
        model.generate("Once upon", draft=machine.draft, draft_tokens=length, **TEXT)
        fixed.append(TEXT["max_tokens"] / (machine.work - before))
    assert adapted > 0.93 * max(fixed) > 1.1


@pytest.mark.parametrize("step", [by_memory, by_arithmetic])
@pytest.mark.parametrize("guess", [None, 0.03, 0.3])
def test_a_drafter_that_is_always_wrong_costs_little(model, blurred, step, guess):
    machine = Machine(model, blurred(30) if guess else "lookup", step, guess)
    found = [machine.speed_up(seed=seed, max_tokens=count) for seed, count in enumerate([200, 600])]
    found.append(sum(machine.speed_up(seed=seed, max_tokens=20) for seed in range(10)) / 10)
    assert min(found) > 0.95


@pytest.mark.parametrize(("step", "guess"), [(by_memory, 1.2), (by_arithmetic, 0.3)])
def test_so_does_one_that_is_right_but_cannot_pay(model, step, guess):
    machine = Machine(model, model, step, guess)
    first = machine.speed_up()
    later = machine.speed_up(max_tokens=600)
    assert first > 0.88
    assert later > 0.96


@pytest.mark.parametrize(("size", "least"), [(2, 1.03), (4, 0.95), (12, 0.95)])
def test_a_batch_drafts_only_if_it_gains_as_a_whole(model, blurred, size, least):
    machine = Machine(model, blurred(0.015), guess=0.3)
    assert machine.speed_up(max_tokens=100) > 1.4
    for turn in range(3):
        prompts = [random_ids(30, seed=100 * turn + n) for n in range(size)]
        assert machine.speed_up(prompts, max_tokens=48) > least
    assert machine.speed_up(max_tokens=100) > 1.4


def test_a_long_prompt_is_read_only_if_the_text_can_repay_it(model):
    machine = Machine(model, model, guess=0.3)
    machine.speed_up([random_ids(500)], max_tokens=40)
    assert guest_of(model, model).costs.steps == 0
    machine.speed_up([random_ids(500, seed=1)], max_tokens=300)
    assert counts(machine.completions)[1] > 200


@pytest.mark.parametrize("seed", range(4))
def test_stalls_of_any_length_do_not_mislead_it(model, blurred, seed):
    machine, chance = Machine(model, blurred(0.02)), random.Random(seed)
    machine.stalls = (1e4 * chance.random() * (chance.random() < 0.15) for _ in itertools.count())
    stalled = machine.speed_up()
    machine.stalls = itertools.repeat(0)
    calm = machine.speed_up()
    assert stalled > 0.9 * calm > 1.4


def test_a_drafter_whose_guess_was_not_worth_checking_still_guesses_next_time(model, monkeypatch):
    machine = Machine(model, model, guess=0.01)
    ticks = itertools.count(step=0.02)  # so that reckoning takes time, which a rest would save
    model._speaker.scheduler.clock = lambda: machine.now + next(ticks)
    check, rounds, declined = Speculation._worth_checking, [], itertools.cycle([True, False])

    def sometimes(speculation, sample):
        rounds.append(len(sample.draft.text))
        sample.draft.guesses = sample.draft.guesses[: 0 if next(declined) else 1]
        return check(speculation, sample)

    monkeypatch.setattr(Speculation, "_worth_checking", sometimes)
    machine.speed_up(max_tokens=60)
    assert {b - a for a, b in itertools.pairwise(rounds[10:])} == {1, 2}


def test_it_takes_up_drafting_again_when_that_pays(model):
    machine = Machine(model, model, by_arithmetic, 0.3)
    machine.speed_up()
    machine.step = by_memory
    machine.speed_up(max_tokens=400)
    assert machine.speed_up() > 1.7

    # A processor is hidden from the drafter, which is then nearly always wrong.
    assert machine.speed_up(processors=lambda ids, logits: -logits, max_tokens=300) > 0.93
    machine.speed_up()
    assert machine.speed_up() > 1.7


def test_lookup_drafts_at_length_where_the_text_quotes_the_prompt(tmp_path):
    quotation = list(range(20, 170))
    model = dunnock.load(save_recital(tmp_path, quotation), "bytes", threads=1)
    machine = Machine(model, "lookup", lambda rows: 1 + 0.05 * min(rows - 1, 16))
    model.generate([*quotation, 1], max_tokens=1)  # so that both runs find the prompt's pages
    assert machine.speed_up([[*quotation, 1]]) > 4
    assert machine.completions[0].tokens == quotation


def test_a_recurrent_model_counts_what_it_must_read_again(model):
    plan = recurrent_plan(False)
    machine = Machine(running(model, plan), running(model, plan, bits=8), guess=0.2)
    good = machine.speed_up()
    machine = Machine(running(model, plan), running(model, recurrent_plan(True)), guess=0.1)
    bad = machine.speed_up()
    assert good > 1.8
    assert bad > 0.95


def test_a_tiny_model_is_seldom_asked_whether_to_draft(model, blurred):
    """Here each look at the clock takes half a step, as Python does beside a tiny model."""
    machine, looks = Machine(model, blurred(30), guess=0.5), itertools.count()
    model._speaker.scheduler.clock = lambda: machine.now + 0.5 * next(looks)
    machine.speed_up(max_tokens=600)
    assert 10 < next(looks) < 200


def test_costs_are_ordered_bounded_and_hopeful():
    costs = StepCosts()
    for rows, seconds in [(1, 1), (1, 60), (2, 50), (2, 70), (16, 99), (8, 3), (8, 3), (9, 9)]:
        costs.record(1, rows, seconds)
    curve = costs.curve(0.1)
    assert [curve(rows) for rows in (1, 2, 8, 18)] == pytest.approx([1, 2, 3, 3 + 10 * 2 / 7])
    assert 2 < curve(3) < curve(7) < 3
    costs.forget(after=3)
    assert (costs.knows(1), costs.knows(8)) == (False, True)
    assert costs.curve(0.1)(1) == pytest.approx(3 / 1.7)
