"""The log-probabilities of many texts of any length."""

from collections.abc import Iterator, Sequence

from dunnock.decoding.speaker import Speaker
from dunnock.notices import Progress
from dunnock.tools.evaluation.predicting import predictions
from dunnock.tools.evaluation.windows import Window, windows


def scores_of(
    speaker: Speaker, texts: Sequence[tuple[list[int], int]], size: int, *, are_prompted: bool
) -> Iterator[tuple[float, bool]]:
    """Each text's total, and whether greedy decoding gives it, as soon as they are known.

    A text is its ids, and the place of the first that is scored. If they `are_prompted`, what
    comes before that is read as the model reads a prompt.
    """

    def every_window() -> Iterator[Window]:
        for ids, first in texts:
            for number, window in enumerate(windows([ids], first, size, size)):
                is_two_way = speaker.two_way and are_prompted and not number
                yield window._replace(two_way=window.first * is_two_way)

    blocks, done = predictions([speaker], every_window()), 0
    with Progress("Scoring", sum(len(ids) - first for ids, first in texts)) as progress:
        for ids, first in texts:
            total, is_greedy, end = 0.0, True, done + len(ids) - first
            while done < end:
                (block,) = next(blocks)
                total += float(block.logprobs.sum())
                is_greedy = is_greedy and block.is_greedy
                progress.reach(done := done + len(block.tokens))
            yield total, is_greedy
