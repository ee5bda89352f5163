"""Learning a drafter's chances and costs, and deciding when it is worth running."""

from collections import deque
from collections.abc import Sequence

from dunnock.decoding.drafting.terms import Chance, Prices, Terms
from dunnock.engine import StepCosts
from dunnock.engine.costs import Curve

LONGEST = 15  # guesses
MOST_REPEATED = 16  # tokens that a recurrent model may have to read again before a draft

_MEMORY, _FIRST_WEIGHT = 32, 4  # guesses that a chance rests on

# Hopes, until steps have been measured: what a row adds, and a drafter's step beside the model's.
_ROW, _DRAFTERS_ROW, _DRAFTERS_STEP = 0.06, 0.25, 0.3
_STEPS_PER_PRICING = 8
# A dear size is not used, so unless it is forgotten, it is never found to have become cheap.
_STEPS_REMEMBERED, _IDLE_STEPS_REMEMBERED = 256, 4096

# A drafter that has fallen behind must earn its reading back within so many tokens, and clearly.
_HORIZON, _CLEARLY = 256, 0.05
_USUAL_UNREAD = 2
# One that does not pay still gets trials, for a share of the time and what it has saved before.
_TRIAL_SHARE, _MOST_SAVED = 0.02, 4.0
# A tiny model's step is as quick as this reckoning. If in vain, it gets only a share of the time.
_RECKONING_SHARE, _RECKONINGS, _LONGEST_REST = 0.01, 5, 128


class Pacer:
    """All requests that use one drafter share one, so a short request starts from what is known."""

    def __init__(
        self, chances: Sequence[float], costs: StepCosts, drafters_costs: StepCosts | None
    ) -> None:
        """`chances` are by grade, until some are measured. A drafter with no costs is free."""
        self.is_free = drafters_costs is None
        self._costs, self._drafters_costs = costs, drafters_costs or StepCosts()
        self._graded = [Chance(each, _FIRST_WEIGHT) for each in chances]
        self._ungraded = Chance(sum(chances) / len(chances), _FIRST_WEIGHT)
        self._saved = _MOST_SAVED  # in plain steps
        self._last_guessed = costs.steps
        self._reckonings = deque([0.0], _RECKONINGS)  # seconds
        self._volunteers, self._earlier_volunteers, self._counted_at = 0, 0, -1
        self._prices: Prices | None = None
        self._priced = (0, 0, 0, 0)

    def terms(self, sequences: int, repeated: int | None) -> Terms | None:
        """None if no step has been measured."""
        costs = self._costs
        now = sequences, costs.steps // _STEPS_PER_PRICING, costs.news, self._drafters_costs.news
        if now != self._priced:
            costs.forget(after=_STEPS_REMEMBERED)
            if costs.steps - self._last_guessed > _IDLE_STEPS_REMEMBERED:
                self._drafters_costs.forget(after=0)
            self._priced, self._prices = now, self._new_prices(sequences)
        return self._prices and Terms(self._graded, self._ungraded, self._prices, repeated)

    def _new_prices(self, sequences: int) -> Prices | None:
        if (model := self._costs.curve(_ROW)) is None:
            return None
        plain = model(sequences)
        checks = [model(sequences * (1 + n)) / plain for n in range(LONGEST + MOST_REPEATED + 1)]
        reckoning = sorted(self._reckonings)[(len(self._reckonings) - 1) // 2] * sequences / plain
        drafter = self._drafters_costs.curve(_DRAFTERS_ROW)
        drafter = drafter or Curve({1: _DRAFTERS_STEP * model(1)}, _DRAFTERS_ROW)
        is_free = self.is_free

        def guess_among(company: int) -> float:
            return 0 if is_free else drafter(company) / company * sequences / plain

        guess, reading = guess_among(sequences), guess_among(_HORIZON)
        return Prices(sequences, reckoning, checks, guess, reading, guess_among)

    def plan(self, terms: Terms, most: int, unread: int, remaining: int) -> int:
        """How many guesses a drafter should set out to make, with `remaining` tokens to come."""
        prices = terms.prices
        reading = prices.reading * max(unread - _USUAL_UNREAD, 0)
        if length := _paying_length(terms, most, reading, remaining):
            if (company := self._volunteer()) >= prices.sequences:
                return length
            shared = terms._replace(prices=prices._replace(guess=prices.guess_among(company)))
            return _paying_length(shared, most, reading, remaining)
        trial = reading + prices.guess_among(1)
        if remaining < LONGEST or self._saved < trial:
            return 0
        # `settle` charges the rest. What was saved up for the reading buys no run of trials.
        self._saved = min(self._saved - trial + prices.guess, _MOST_SAVED)
        if reading:  # the text has moved on, and with it what was learned
            self._ungraded.weight = _FIRST_WEIGHT
        return 1

    def _volunteer(self) -> int:
        """Counts a sample that would draft if all did, and says how many are likely to."""
        if self._counted_at != self._costs.steps:
            self._counted_at = self._costs.steps
            self._earlier_volunteers, self._volunteers = self._volunteers, 0
        self._volunteers += 1
        return max(self._volunteers, self._earlier_volunteers)

    def spent(self, seconds: float) -> None:
        """In reckoning one sample's draft."""
        self._reckonings.append(seconds)

    def rest(self, samples: int) -> int:
        """These have no draft for this step. Says for how many more they should go without."""
        if self._prices is None:
            return 0
        steps = min(int(self._prices.reckoning / _RECKONING_SHARE), _LONGEST_REST)
        share = samples / self._prices.sequences  # the batch's other requests add theirs
        self._costs.skip(int(steps * share))
        self._saved += _TRIAL_SHARE * (1 + steps) * share
        if self.is_free:  # it has no reading to save up for
            self._saved = min(self._saved, _MOST_SAVED)
        return steps

    def settle(self, terms: Terms, grades: Sequence[int], right: int, known: int, fed: int) -> None:
        """The first `right` guesses came true, of the `known` that the text has reached."""
        prices, self._last_guessed = terms.prices, self._costs.steps
        gain = min(right, fed) - (prices.checks[fed] - 1) - prices.guess * len(grades)
        gain -= prices.reckoning * bool(fed)  # or else a rest makes up for it
        self._saved = min(max(self._saved + gain, -_MOST_SAVED), max(self._saved, _MOST_SAVED))
        # A run of losses says that the text has changed.
        memory = _MEMORY if self._saved > 0 else _FIRST_WEIGHT
        for index in range(min(right + 1, known)):
            self._graded[grades[index]].learn(index < right, memory)
            self._ungraded.learn(index < right, memory)


def _paying_length(terms: Terms, most: int, reading: float, remaining: int) -> int:
    length, rate = terms.best((), most)
    gain = (1 - 1 / rate - _CLEARLY) * min(remaining, _HORIZON)
    return length if not reading or gain > reading else 0
