"""A first pass over a pickle, for what Python's reader would take on trust.

That allocates whatever a length or an index of its memo asks for. It also hashes a key by
recursion and with no memory, so a deep tuple crashes it, and one of shared parts never ends.
"""

import functools
import io
import pickle
from typing import BinaryIO

_FIRST_READ = 1 << 20
# Items in all the tuples that are made or used again, were each written out.
_MOST_TUPLE_ITEMS = 1 << 28  # a chain this costly is 23,000 deep, which a stack can hold
_FREE_TUPLE_ITEMS, _TUPLE_ITEMS_PER_BYTE = 1 << 20, 16
_ATOM, _PUT, _GET, _SIZED, _MARK, _JOIN, _DROP, _RARE = range(8)


@functools.cache
def _opcodes() -> list[tuple[int, int, int]]:
    """By code: a kind, the argument's width, and the items taken; -1 is all since the mark."""
    table = [(_RARE, 0, 0)] * 256
    for kind, items, widths in (
        (_ATOM, 0, "NONE NEWTRUE NEWFALSE EMPTY_LIST EMPTY_TUPLE EMPTY_DICT EMPTY_SET"),
        (_ATOM, 0, "BININT1:1 BININT2:2 BININT:4 BINFLOAT:8"),
        (_PUT, 0, "MEMOIZE BINPUT:1 LONG_BINPUT:4"),
        (_GET, 0, "BINGET:1 LONG_BINGET:4"),
        (_SIZED, 0, "SHORT_BINUNICODE:1 SHORT_BINBYTES:1 SHORT_BINSTRING:1 LONG1:1"),
        (_SIZED, 0, "BINUNICODE:4 BINBYTES:4 BINSTRING:4 BINUNICODE8:8 BINBYTES8:8 BYTEARRAY8:8"),
        (_MARK, 0, "MARK"),
        *((_JOIN, count, f"TUPLE{count}") for count in (1, 2, 3)),
        (_JOIN, -1, "TUPLE"),
        # What a call gives is taken for an atom, as `unpickling` lets none give a tuple.
        (_DROP, 0, "PROTO:1 BINPERSID"),
        (_DROP, 1, "APPEND BUILD REDUCE NEWOBJ STACK_GLOBAL"),
        (_DROP, 2, "SETITEM NEWOBJ_EX"),
        (_DROP, -1, "APPENDS SETITEMS ADDITEMS POP_MARK"),
    ):
        for name, _, width in (each.partition(":") for each in widths.split()):
            table[getattr(pickle, name)[0]] = kind, int(width or 0), items
    return table


def next_pickle(stream: BinaryIO) -> bytearray:
    """Raises an `EOFError` if it is cut short, and any other exception if it is unsound."""
    start, end = stream.tell(), stream.seek(0, io.SEEK_END)
    size = _FIRST_READ
    while True:  # gigabytes of tensors may follow it
        stream.seek(start)
        content = bytearray(stream.read(size))
        if (length := _length(content)) <= len(content):
            stream.seek(start + length)
            del content[length:]
            return content
        if length > end - start or len(content) < size:
            raise EOFError
        size = max(16 * size, 2 * length)


def _length(content: bytearray) -> int:
    """Past the content's end if it holds only a part. Frames are emptied, as they might lie."""
    opcodes, number = _opcodes(), int.from_bytes
    stack: list[int] = []  # the items of each value, if it is a tuple
    marks: list[int] = []
    memo: dict[int, int] = {}
    at, end = 0, len(content)
    allowance = min(_FREE_TUPLE_ITEMS + _TUPLE_ITEMS_PER_BYTE * end, _MOST_TUPLE_ITEMS)
    while at < end:
        kind, width, items = opcodes[content[at]]
        start = at + 1
        at = start + width
        if kind == _ATOM:
            stack.append(1)
        elif kind == _PUT:
            if (index := number(content[start:at], "little") if width else len(memo)) > at:
                raise pickle.UnpicklingError("an index of its memo is out of range")
            memo[index] = stack[-1]
        elif kind == _SIZED:
            at += number(content[start:at], "little")
            stack.append(1)
        elif kind == _GET:
            stack.append(memo.get(number(content[start:at], "little"), 1))
            allowance -= stack[-1]
        elif kind == _MARK:
            marks.append(len(stack))
        elif kind == _DROP:
            del stack[marks.pop() if items < 0 else len(stack) - items :]
        elif kind == _JOIN:
            first = marks.pop() if items < 0 else len(stack) - items
            stack[first:] = (1 + sum(stack[first:]),)
            if (allowance := allowance - stack[-1]) < 0:
                break
        elif content[at - 1] == pickle.STOP[0]:
            if allowance < 0:
                break
            return at
        else:
            at = _follow_rare(content, at, stack, marks, memo)
            allowance -= stack[-1] if stack else 0
    if allowance < 0:
        raise pickle.UnpicklingError("its tuples nest too deeply")
    return at + 1


def _follow_rare(
    content: bytearray, at: int, stack: list[int], marks: list[int], memo: dict[int, int]
) -> int:
    """Where the opcode that ends at `at` has its arguments end."""

    def after_line(start: int) -> int:
        return content.find(b"\n", start) + 1 or len(content)

    match code := bytes(content[at - 1 : at]):
        case pickle.FRAME:
            content[at : at + 8] = bytes(len(content[at : at + 8]))
            return at + 8
        case pickle.POP:
            (marks if marks and marks[-1] == len(stack) else stack).pop()
        case pickle.DUP:
            stack.append(stack[-1])
        case pickle.LIST | pickle.DICT | pickle.FROZENSET | pickle.OBJ | pickle.INST:
            stack[marks.pop() :] = (1,)
            return after_line(after_line(at)) if code == pickle.INST else at
        case pickle.GLOBAL:
            stack.append(1)
            return after_line(after_line(at))
        case pickle.INT | pickle.LONG | pickle.FLOAT | pickle.STRING | pickle.UNICODE:
            stack.append(1)
            return after_line(at)
        case pickle.PUT | pickle.GET if (stop := content.find(b"\n", at)) >= 0:
            if (index := int(content[at:stop])) > at:
                raise pickle.UnpicklingError("an index of its memo is out of range")
            if code == pickle.PUT:
                memo[index] = stack[-1]
            else:
                stack.append(memo[index])
            return stop + 1
        case pickle.PUT | pickle.GET:
            return len(content)
        case _:  # such as a number of over 600 digits, which Python might refuse to print
            raise pickle.UnpicklingError(f"it has the opcode {code!r}")
    return at
