"""llama2.c's `tokenizer.bin`: a SentencePiece BPE as pieces and scores, which no library reads."""

import heapq
import re
import struct

from dunnock.errors import DunnockError
from dunnock.text.tokenizer import SPACE_MARK, PieceTokenizer, Recipe

_SPECIALS = {"<unk>": 0, "<s>": 1, "</s>": 2}
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")
_ENTRY = struct.Struct("<fI")  # score, length


def _entries(content: bytes, source: str) -> list[tuple[float, bytes]]:
    entries = []
    offset = 4  # past the length of the longest piece
    while offset + _ENTRY.size <= len(content):
        score, length = _ENTRY.unpack_from(content, offset)
        offset += _ENTRY.size + length
        entries.append((score, content[offset - length : offset]))
    if offset != len(content) or len(entries) <= len(_SPECIALS) or b"<s>" not in entries[1][1]:
        raise DunnockError(
            f"{source} is cut short, or is not a llama2.c tokenizer. Copy or export it again."
        )
    return entries


class Llama2cTokenizer(PieceTokenizer):
    dummy_prefix = True

    def __init__(self, content: bytes, source: str) -> None:
        entries = _entries(content, source)
        super().__init__(source, len(entries), dict(_SPECIALS))
        self.start_token, self.end_token = _SPECIALS["<s>"], _SPECIALS["</s>"]
        self.added_before = [self.start_token]
        self._content = content
        self._scores = [score for score, _ in entries]
        self._pieces = [name.encode() for name in _SPECIALS]
        self._ids: dict[bytes, int] = {}
        self._byte_ids: dict[int, int] = {}
        for token, (_, piece) in list(enumerate(entries))[len(_SPECIALS) :]:
            if byte := _BYTE_TOKEN.fullmatch(piece):
                piece = bytes.fromhex(byte[1].decode())
                self._byte_ids[piece[0]] = token
            else:
                self._ids.setdefault(piece, token)
            self._pieces.append(piece)

    def recipe(self) -> Recipe:
        return Recipe("llama2c", self._content)

    def _knows(self, character: str) -> bool:
        return character.encode() in self._ids or self._byte_ids.keys() >= set(character.encode())

    def _encode(self, text: str, first: bool) -> list[int]:
        # To SentencePiece, its own space mark is a space.
        symbols = self._merged([each.encode() for each in " " + text.replace(SPACE_MARK, " ")])
        ids = []
        for symbol in symbols:
            if symbol in self._ids:
                ids.append(self._ids[symbol])
            else:
                ids += [self._byte_ids.get(byte, _SPECIALS["<unk>"]) for byte in symbol]
        return ids

    def _merged(self, symbols: list[bytes]) -> list[bytes]:
        """Joins the neighbours whose union scores highest, leftmost first, until none can join."""
        end = len(symbols)
        following, preceding = list(range(1, end + 1)), list(range(-1, end))
        candidates: list[tuple[float, int, bytes]] = []

        def offer(left: int) -> None:
            if left >= 0 and following[left] < end:
                union = symbols[left] + symbols[following[left]]
                if union in self._ids:
                    heapq.heappush(candidates, (-self._scores[self._ids[union]], left, union))

        for left in range(end):
            offer(left)
        while candidates:
            _, left, union = heapq.heappop(candidates)
            right = following[left]
            if symbols[left] and right < end and symbols[left] + symbols[right] == union:
                symbols[left], symbols[right] = union, b""
                following[left] = following[right]
                preceding[following[right]] = left
                offer(preceding[left])
                offer(left)
        return [symbol for symbol in symbols if symbol]

    def _entry(self, name: str) -> int | None:
        return self._ids.get(name.encode())

    def _piece(self, token: int) -> bytes:
        return self._pieces[token]
