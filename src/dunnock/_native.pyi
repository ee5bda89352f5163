"""The C++ core. Every shape and index is checked; a bad one raises ValueError."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

FRAME: int
"""The space of a row's working values."""
WIDEST_PANEL: int
"""A linear writes its output in whole multiples of this."""

def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4
    ternary = 5

class Source(enum.Enum):
    token = 0
    position = 1

class Function(enum.Enum):
    """Has a member for each name in `dunnock.plan.FUNCTIONS`."""

    copy = 12

class Reduction(enum.Enum):
    sum = 0
    max = 1
    min = 2

_Code = Sequence[tuple[Function, Sequence[int]]]

class Isa:
    def __init__(self, name: str, /) -> None: ...
    @property
    def name(self) -> str: ...
    def round_weights(
        self,
        format: Format,
        rows: NDArray[np.uint8],
        codes: NDArray[np.int8],
        scales: NDArray[np.float32],
    ) -> None:
        """Rotate and round `rows`, given as bytes, into `codes` and `scales`."""
    def rounded_width(self, format: Format, columns: int, /) -> int:
        """The floats of a frame that a rounded input takes."""
    def log_sum_exp(self, logits: NDArray[np.float32], /) -> float: ...

class Output:
    """float32 `[rows, width]`. It becomes an array only on demand, which costs microseconds."""

    def __array__(self, dtype: None = None, copy: bool | None = None) -> NDArray[np.float32]: ...

def coin(seed: int, sample: int, step: int, /) -> float:
    """From [0, 1), and independent of the draw with the same key."""

class Repeats:
    """Where the end of a growing text has occurred before. `native/repeats.h` says more."""

    def __init__(self, text: NDArray[np.int32], window: int, /) -> None: ...
    def copy(self) -> Repeats: ...
    def append(self, token: int, /) -> None: ...
    def followers(self, least: int, /) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Tokens, and the length of the longest ending that each has followed."""

class Candidates:
    """The tokens still in the running at one step. `native/candidates/` says more."""

    def __init__(self, isa: Isa, vocabulary: int, temperature: float, /) -> None: ...
    def reset(self, logits: Output | NDArray[np.float32], row: int, /) -> bool:
        """Start from the first `vocabulary` logits of a row. False if they are not sound."""
    def divide(self, temperature: float, /) -> None: ...
    def replace(self, logits: NDArray[np.float32], /) -> float: ...
    def add(self, tokens: NDArray[np.int32], amounts: NDArray[np.float64], /) -> None: ...
    def scale(self, tokens: NDArray[np.int32], positive: float, negative: float, /) -> None: ...
    def bend(self, square: float, cube: float, /) -> None: ...
    def restrict(self, words: NDArray[np.int32], /) -> bool: ...
    def remove(self, tokens: NDArray[np.int32], /) -> None: ...
    def keep_best(self, count: int, /) -> None: ...
    def keep_count(self, count: int, /) -> None: ...
    def keep_mass(self, mass: float, /) -> None: ...
    def keep_typical(self, mass: float, /) -> None: ...
    def keep_within(self, gap: float, /) -> None: ...
    def __len__(self) -> int:
        """How many tokens are left."""
    def count_within(self, gap: float, /) -> int: ...
    def best(self, count: int, /) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Tokens and their gaps."""
    def totals(self) -> tuple[float, float]:
        """The surprise of the best token and the entropy, in nats."""
    def deviation(self) -> float: ...
    def gap(self, token: int, /) -> float: ...
    def logprob(self, token: int, /) -> float: ...
    def score(self, token: int, /) -> float: ...
    def ids(self) -> NDArray[np.int32]:
        """May hold removed tokens, except after `keep_best`."""
    def gaps(self) -> NDArray[np.float32]:
        """One for each of `ids`."""
    def row(self) -> NDArray[np.float32]:
        """A copy of the whole vocabulary's logits, with -inf for removed tokens."""
    def draw(self, seed: int, sample: int, step: int, /) -> int: ...

class Matrix:
    def __init__(
        self,
        runner: Runner,
        format: Format,
        rows: int,
        columns: int,
        kept: Matrix | None = None,
        kept_columns: Sequence[int] = (),
        compact: bool = False,
    ) -> None: ...
    def pack(
        self, first_row: int, rows: NDArray[np.uint8], scales: NDArray[np.float32] | None = None
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...

class Table:
    """Floats in plain rows."""

    def __init__(self, runner: Runner, format: Format, rows: int, columns: int, /) -> None: ...
    def fill(self, first_row: int, rows: NDArray[np.uint8]) -> None: ...

class Slot:
    def __init__(self, space: int, offset: int, width: int, /) -> None: ...
    @property
    def space(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def width(self) -> int: ...

class Layout:
    def __init__(
        self, channels: Sequence[tuple[int, int, int, bool]], states: Sequence[int], /
    ) -> None: ...

class Cache:
    def __init__(self, layout: Layout, pages: int, slots: int, /) -> None: ...

class Scoring:
    def __init__(
        self,
        program: _Code,
        terms: int,
        tables: Sequence[tuple[Slot, int, int, int]],
        softmax: bool,
        sinks: Sequence[float],
        /,
    ) -> None: ...

class Program:
    """Each op's method appends it. `native/runner/` says what the arguments mean."""

    def __init__(self, isa: Isa, layout: Layout, /) -> None: ...
    def constant(self, values: NDArray[np.float32], /) -> Slot: ...
    def output(self, name: str, width: int, /) -> Slot: ...
    def label(self, label: str, /) -> None:
        """What a profile calls the ops that are added from now on."""
    def port(self, width: int, /) -> Slot: ...
    def input(self, source: Source, output: Slot, wanted_only: bool, /) -> None: ...
    def given(self, output: Slot, wanted_only: bool, /) -> None: ...
    def lookup(
        self, table: Matrix | Table, index: Slot, output: Slot, wanted_only: bool, /
    ) -> None: ...
    def gather(
        self, input: Slot, indices: Sequence[int], output: Slot, wanted_only: bool, /
    ) -> None: ...
    def pick(self, input: Slot, indices: Slot, output: Slot, wanted_only: bool, /) -> None: ...
    def map(
        self,
        inputs: Sequence[tuple[Slot, int, int, int]],
        program: _Code,
        output: Slot,
        wanted_only: bool,
        /,
    ) -> None: ...
    def reduce(
        self, reduction: Reduction, input: Slot, output: Slot, wanted_only: bool, /
    ) -> None: ...
    def matmul(
        self,
        a: Slot,
        b: Slot,
        batch: int,
        m: int,
        k: int,
        n: int,
        transposed: bool,
        output: Slot,
        wanted_only: bool,
        /,
    ) -> None: ...
    def norm(
        self,
        input: Slot,
        size: int,
        centred: bool,
        epsilon: float,
        gain: Slot | None,
        bias: Slot | None,
        output: Slot,
        wanted_only: bool,
    ) -> None: ...
    def rope(
        self,
        input: Slot,
        head_size: int,
        adjacent: bool,
        cos: Slot,
        sin: Slot,
        output: Slot,
        wanted_only: bool,
        /,
    ) -> None: ...
    def turn(
        self,
        input: Slot,
        size: int,
        spared: int,
        site: int,
        first_head: int,
        output: Slot,
        wanted_only: bool,
        /,
    ) -> None: ...
    def softmax(self, input: Slot, size: int, output: Slot, wanted_only: bool, /) -> None: ...
    def top_k(self, input: Slot, indices: bool, output: Slot, wanted_only: bool, /) -> None: ...
    def hash(
        self,
        inputs: Sequence[Slot],
        multipliers: Sequence[int],
        modulus: int,
        output: Slot,
        wanted_only: bool,
        /,
    ) -> None: ...
    def experts(
        self,
        matrices: Sequence[Matrix],
        choices: Slot,
        inputs: Sequence[Slot],
        biases: Slot | None,
        output: Slot,
        wanted_only: bool,
    ) -> None: ...
    def shift(
        self, channel: int, distance: int, initial: Slot, output: Slot, wanted_only: bool, /
    ) -> None: ...
    def round(self, format: Format, input: Slot, output: Slot, wanted_only: bool, /) -> None: ...
    def linear(
        self,
        matrix: Matrix,
        input: Slot,
        kept_input: Slot | None,
        bias: Slot | None,
        output: Slot,
        wanted_only: bool,
    ) -> None: ...
    def rescore(
        self,
        exact: Table,
        count: int,
        input: Slot,
        bias: Slot | None,
        logits: Slot,
        wanted_only: bool,
    ) -> None: ...
    def remember(self, channel: int, keys: Slot | None, values: Slot) -> None: ...
    def attention(
        self,
        channel: int,
        queries: Slot,
        scale: float,
        window: int,
        scoring: Scoring | None,
        output: Slot,
        wanted_only: bool,
    ) -> None: ...
    def scan(self, body: Program, state: int, operands: Sequence[Slot], output: Slot, /) -> None:
        """Takes the body over, and leaves it empty."""

class Runner:
    def __init__(self, isa: Isa, threads: int, /) -> None: ...
    def run(
        self,
        program: Program,
        cache: Cache,
        spans: Sequence[tuple[Sequence[int], int, Sequence[int], int, int, int]],
        masks: Sequence[NDArray[np.int32] | None] = (),
        /,
    ) -> dict[str, Output]: ...
    def run_noised(
        self,
        program: Program,
        cache: Cache,
        spans: Sequence[tuple[Sequence[int], int, Sequence[int], int, int, int]],
        noises: Sequence[tuple[int, Sequence[float]] | None],
        masks: Sequence[NDArray[np.int32] | None] = (),
        /,
    ) -> dict[str, Output]: ...
    def run_given(
        self,
        program: Program,
        cache: Cache,
        spans: Sequence[tuple[Sequence[int], int, Sequence[int], int, int, int]],
        given: Sequence[NDArray[np.float32]],
        /,
    ) -> dict[str, Output]:
        """With `[tokens, width]` floats for each span."""
    def copy_page(self, cache: Cache, source: int, target: int, /) -> None: ...
    def copy_slot(self, cache: Cache, source: int, target: int, /) -> None: ...
    def start_profile(self) -> None: ...
    def stop_profile(self) -> tuple[int, list[tuple[str, float, float, float]]]:
        """The steps since the start, and `(label, seconds, bytes read, multiply-adds)`."""
    def read_bandwidth(self, size: int, /) -> float:
        """Bytes a second, from a block of that size."""
    def product_peak(self, format: Format, /) -> float:
        """Multiply-adds a second, with everything in the first-level cache."""
