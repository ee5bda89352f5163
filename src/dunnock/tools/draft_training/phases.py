"""The two halves of a run, writing and training, each for its share of the time."""

import contextlib
import shutil
from collections.abc import Callable

from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError
from dunnock.notices import Progress, logger
from dunnock.tools.draft_training.learning import FEWEST_ROWS, Acceptance, Learner
from dunnock.tools.draft_training.scripts import Scripts
from dunnock.tools.draft_training.workshop import Workshop
from dunnock.tools.draft_training.writing import Writer

Clock = Callable[[], float]

_SECONDS_BETWEEN_SAVES = 20
_MOST_BYTES = 8 << 30  # of the corpus; and never more than half of the free disk
_MOST_SCRIPTS_IN_VAIN = 4096
_REPORTS = 10


class _Stopwatch:
    """Seconds of one phase, over every run that has worked on it."""

    def __init__(self, clock: Clock, earlier: float) -> None:
        self._clock, self._zero = clock, clock() - earlier
        self._saved_at = earlier

    def __call__(self) -> float:
        return self._clock() - self._zero

    def is_time_to_save(self) -> bool:
        if is_due := (now := self()) - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._saved_at = now
        return is_due


def write(shop: Workshop, speaker: Speaker, scripts: Scripts, seconds: float, clock: Clock) -> None:
    ledger, corpus = shop.ledger, shop.corpus
    most_bytes = min(_MOST_BYTES, (corpus.bytes + shutil.disk_usage(shop.folder).free) // 2)
    writer, watch = (
        Writer(speaker, scripts, ledger.next_script),
        _Stopwatch(clock, ledger.writing_seconds),
    )

    def save() -> None:
        corpus.add(writer.so_far())
        ledger.next_script, ledger.writing_seconds = writer.next_script, watch()
        shop.save({})

    with contextlib.closing(writer), Progress("Writing text", seconds) as progress:
        while (is_scant := corpus.length + writer.waiting < FEWEST_ROWS) or (
            watch() < seconds and corpus.bytes < most_bytes
        ):
            if is_scant and writer.next_script > _MOST_SCRIPTS_IN_VAIN:
                raise DunnockError(
                    "The model ends every text at once, so there is nothing to learn from. Give "
                    "it some with --text."
                )
            corpus.add(writer.write())
            progress.reach(min(watch(), seconds))
            if watch.is_time_to_save():
                save()
        save()


def train(shop: Workshop, learner: Learner, seconds: float, clock: Clock) -> Acceptance:
    ledger = shop.ledger
    watch = _Stopwatch(clock, ledger.training_seconds)

    def save() -> None:
        ledger.steps, ledger.training_seconds = learner.steps, watch()
        shop.save(learner.state())

    def scored(done: float) -> Acceptance:
        acceptance = learner.acceptance()
        logger.info(
            "Training: %d%%, step %d. Held-out acceptance: %.1f%% greedy, %.1f%% sampled",
            *(100 * done, learner.steps, 100 * acceptance.greedy, 100 * acceptance.sampled),
        )
        return acceptance

    reported = -1
    with Progress("Training", seconds) as progress:
        while (done := watch() / seconds) < 1 or not learner.steps:
            if int(done * _REPORTS) > reported:
                reported = int(done * _REPORTS)
                scored(min(done, 1))
            learner.step(done if done < 1 else 0)
            progress.reach(min(watch(), seconds))
            if watch.is_time_to_save():
                save()
    save()
    return scored(1)
