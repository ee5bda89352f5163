"""A ragged step as a few padded rectangles of sequences by tokens. All of this is on the host."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.protocol import PAGE_POSITIONS, Masks, Noise, Span
from dunnock.backends.torch.storage import SPARE

MOST_REPLAYED = 64  # sequences
START, COUNT, TWO_WAY, SLOT, TOKENS = range(5)
"""The columns of a table. The tokens are followed by the places of the pages."""

_FEWEST_KEYS = 128
_LONGEST_DRAFT = 32
_LONGEST_PIECE = 512
_MOST_ROWS = 1024
_WORKING_BYTES = 256 << 20  # of one attention


class Piece(NamedTuple):
    """A span, or part of a long one."""

    tokens: list[int]
    start: int
    pages: list[int]
    wanted: int
    two_way: int
    slot: int
    noise: Noise | None
    row: int  # of its first output, in the step's

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Shape(NamedTuple):
    sequences: int
    tokens: int
    keys: int  # in whole pages; 0 if the plan has none


class Appetite(NamedTuple):
    """The working memory of a plan's hungriest attention."""

    key_bytes: int
    pair_bytes: int  # for each query and key

    def bytes_for(self, shape: Shape) -> int:
        return shape.sequences * shape.keys * (self.key_bytes + shape.tokens * self.pair_bytes)


def rectangles(
    step: Sequence[Span], noises: Sequence[Noise | None], appetite: Appetite, has_state: bool
) -> Iterator[list[Piece]]:
    """In the order in which they must run. Single tokens go apart from prompts, to be replayed."""
    singles: list[Piece] = []
    prompts: list[Piece] = []
    row = 0
    for span, noise in zip(step, noises, strict=True):
        piece = Piece(*span, noise, row)
        row += piece.wanted
        if len(piece.tokens) == 1:
            singles.append(piece)
        elif _is_draft(piece) and not has_state:
            singles += _token_by_token(piece)
        else:
            *earlier, piece = _cut(piece, appetite)
            yield from ([each] for each in earlier)
            (singles if len(piece.tokens) == 1 else prompts).append(piece)
    # The earliest positions first, as a draft may lie in several groups.
    for group in reversed(list(_grouped(singles, appetite))):
        yield sorted(group, key=lambda piece: (not piece.wanted, piece.row))
    yield from _grouped(prompts, appetite)


def _is_draft(piece: Piece) -> bool:
    follows_prompt = piece.start >= max(piece.two_way, 1)
    return follows_prompt and piece.wanted == len(piece.tokens) <= _LONGEST_DRAFT


def _token_by_token(piece: Piece) -> Iterator[Piece]:
    """As sequences that share their pages, which each layer writes before it reads.

    Run eagerly, a draft would cost more than the replayed steps that it saves.
    """
    for offset, token in enumerate(piece.tokens):
        start, row = piece.start + offset, piece.row + offset
        yield piece._replace(tokens=[token], start=start, wanted=1, row=row)


def _cut(piece: Piece, appetite: Appetite) -> Iterator[Piece]:
    fitting = _WORKING_BYTES // max(piece.stop * appetite.pair_bytes, 1)
    longest = min(max(fitting, PAGE_POSITIONS), _LONGEST_PIECE)
    while len(piece.tokens) > (count := max(longest, piece.two_way - piece.start)):
        tokens, rest = piece.tokens[:count], piece.tokens[count:]
        wanted = max(piece.wanted - len(rest), 0)
        yield piece._replace(tokens=tokens, wanted=wanted)
        piece = piece._replace(
            tokens=rest,
            start=piece.start + count,
            wanted=piece.wanted - wanted,
            row=piece.row + wanted,
        )
    yield piece


def _grouped(pieces: list[Piece], appetite: Appetite) -> Iterator[list[Piece]]:
    """Longest first, so that one long text does not have every short one padded to its length."""

    def fits(group: list[Piece]) -> bool:
        shape = shape_of(group)
        most_rows = MOST_REPLAYED if shape.tokens == 1 else _MOST_ROWS
        rows = shape.sequences * shape.tokens
        return rows <= most_rows and appetite.bytes_for(shape) <= _WORKING_BYTES

    if pieces and fits(pieces):
        yield pieces
        return
    pieces = sorted(pieces, key=lambda piece: (-len(piece.tokens), -piece.start))
    while pieces:
        count = len(pieces)
        while count > 1 and not fits(pieces[:count]):
            count = _power_of_two(count) // 2
        yield pieces[:count]
        pieces = pieces[count:]


def shape_of(pieces: list[Piece]) -> Shape:
    """Single tokens are padded to a bucket, so that few shapes need recording."""
    tokens = max([len(piece.tokens) for piece in pieces])
    stop = max([piece.stop for piece in pieces]) if pieces[0].pages else 0
    if tokens > 1:
        return Shape(len(pieces), tokens, in_whole_pages(stop))
    return Shape(_power_of_two(len(pieces)), 1, stop and max(_power_of_two(stop), _FEWEST_KEYS))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def in_whole_pages(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS) * PAGE_POSITIONS


def table_of(
    pieces: list[Piece], shape: Shape, pages: Mapping[int, int], slots: Mapping[int, int]
) -> NDArray[np.int64]:
    """All that the device is told of a rectangle, given the places of pages and slots.

    A row of padding is a sequence with no tokens, whose pages and slot are the spare ones.
    """
    first_page, most_pages = TOKENS + shape.tokens, shape.keys // PAGE_POSITIONS
    table = np.zeros((shape.sequences, first_page + most_pages), np.int64)
    table[:, SLOT] = table[:, first_page:] = SPARE
    for row, piece in zip(table, pieces, strict=False):
        count, slot = len(piece.tokens), slots.get(piece.slot, SPARE)
        line = [piece.start, count, piece.two_way, slot, *piece.tokens]
        line += [0] * (shape.tokens - count)
        if pages:  # else the plan has no channels
            line += map(pages.__getitem__, piece.pages[:most_pages])
        row[: len(line)] = line
    return table


def wanted_rows(pieces: list[Piece], shape: Shape) -> NDArray[np.int64]:
    ends = [index * shape.tokens + len(piece.tokens) for index, piece in enumerate(pieces)]
    rows = [range(end - piece.wanted, end) for end, piece in zip(ends, pieces, strict=True)]
    return np.array([row for each in rows for row in each], np.int64)


def masks_of(pieces: list[Piece], shape: Shape, masks: Masks, words: int) -> NDArray[np.int32]:
    """`[sequences * tokens, words]`. A row that has no mask adds no token to those rescored."""
    table = np.zeros((shape.sequences * shape.tokens, words), np.int32)
    own = [mask for piece in pieces for mask in masks[piece.row : piece.row + piece.wanted]]
    for row, mask in zip(wanted_rows(pieces, shape), own, strict=True):
        if mask is not None:
            table[row, : len(mask)] = mask[:words]
    return table
