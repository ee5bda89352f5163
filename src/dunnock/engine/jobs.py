"""What a decoding method gives the scheduler: a job, and the feeds that it yields."""

from collections.abc import Callable, Generator

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.protocol import Masks, Noise, Outputs
from dunnock.engine.guests import Guest
from dunnock.engine.sequences import Lease, Sequence


class Feed:
    """Tokens to append to a sequence. The last `wanted` of them give outputs.

    With noise, they leave the sequence's cache unlike a clean one, so it must not be reusable.
    If the scheduler `rescores`, `masks` may say what a constraint allows in each wanted row.
    Feeds that are yielded together are all for one guest, or all for none. A guest may need
    floats to be `given` with each token, `[tokens, width]`; such a feed is never cut.
    """

    __slots__ = (
        "given",
        "guest",
        "masks",
        "noise",
        "outputs",
        "row",
        "sequence",
        "tokens",
        "wanted",
    )
    # Once no tokens are left: the outputs of a whole step, and this feed's first row in them.
    outputs: Outputs
    row: int

    def __init__(
        self, sequence: Sequence, tokens: list[int], wanted: int = 1, guest: Guest | None = None
    ) -> None:
        self.guest = guest
        self.sequence = sequence
        self.tokens = tokens
        self.wanted = wanted
        self.noise: Noise | None = None
        self.masks: Masks = ()
        self.given: NDArray[np.float32] | None = None

    def output(self, name: str) -> NDArray[np.float32]:
        """`[wanted, size]`"""
        return np.asarray(self.outputs[name])[self.row : self.row + self.wanted]


Method = Generator[list[Feed], None, None]


class Job:
    """A method, with the most pages and sequences that it can ever hold at once.

    `parked` counts further slots, with no row: a sequence that waits to be forked, or a mark.
    `on_finish` is called when the job ends without an error, even if it is cancelled unstarted.
    """

    def __init__(
        self,
        method: Callable[[Lease], Method],
        pages: int,
        sequences: int = 1,
        on_finish: Callable[[], None] | None = None,
        parked: int = 0,
    ) -> None:
        self.method = method
        self.pages = pages
        self.sequences = sequences
        self.slots = sequences + parked
        self.on_finish = on_finish
        self.cancelled = False
        self.done = False
        self.error: BaseException | None = None
