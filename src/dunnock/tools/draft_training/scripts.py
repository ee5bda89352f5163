"""What the model is set to write or read: the texts that a head learns from."""

import dataclasses
import random
from typing import NamedTuple

from dunnock.loading.identity import Identity
from dunnock.loading.self_sampling import Manner
from dunnock.text.chat import chat_format
from dunnock.text.streams import shared_length
from dunnock.tools.draft_training.pieces import Pieces

# Beyond this, reading the model's cache slows the writing, and a head learns nothing new.
LONGEST_TEXT = 256
UNSEEN = 1 << 40  # the number of the first script that is for measuring
_LONGEST_QUESTION = 48
_SUBJECT_TOKENS = 8  # that are drawn at a temperature of 1, so that texts differ
_LONGEST_CUE = 32  # of the user's text, as a prompt
_TEMPERATURES = (0.0, 0.5, 0.8, 0.8, 1.0)
_CHATS = 0.75  # of the texts of a model that has a chat format
_ONE_LINERS = 0.75  # of their questions
_FIRST_WORD_HEAT = 4.0  # or else a third of the questions begin with "I"


class Turn(NamedTuple):
    """The model reads `given`, and writes until a stop token, or until it has written `most`."""

    given: list[int]
    most: int = 0
    temperature: float = 1.0
    stop_tokens: frozenset[int] = frozenset()


class Script(NamedTuple):
    prompt: list[int]  # of which nothing is learnt
    turns: list[Turn]
    seed: int


class _Chat(NamedTuple):
    opening: list[int]  # before a question
    closing: list[int]  # between it and its answer
    stops: frozenset[int]
    line_ends: frozenset[int]


class Scripts:
    """An endless series. The user's text comes first, and then cues for more like it."""

    def __init__(self, identity: Identity, text: str | None = None) -> None:
        self._length = min(LONGEST_TEXT, identity.info.context)
        self._manner = manner = dataclasses.replace(Manner.of(identity), context=self._length // 2)
        tokenizer = identity.tokenizer
        self._stops = frozenset(
            tokenizer.token_id(each) if isinstance(each, str) else each
            for each in manner.stop_tokens
        )
        room = max(self._length - len(manner.opening), 2)
        self.pieces = None if text is None else Pieces(text, identity, room)
        self._cue = min(_LONGEST_CUE, room // 2)

        self._chat: _Chat | None = None
        if (form := chat_format(tokenizer, manner.opening)).notice is None:
            one, other = (form.encode([{"role": "user", "content": each}]) for each in "a?")
            opening = one[: shared_length(one, other)]
            closing = one[len(one) - shared_length(one[::-1], other[::-1]) :]
            if opening and closing and len(one) + 2 * _LONGEST_QUESTION < identity.info.context:
                line_ends = frozenset(each for each in closing if "\n" in tokenizer.decode([each]))
                self._chat = _Chat(opening, closing, self._stops | {*form.stop_tokens}, line_ends)

    def __getitem__(self, number: int) -> Script:
        generator, opening = random.Random(number), self._manner.opening
        seed, temperature = generator.getrandbits(32), generator.choice(_TEMPERATURES)
        if self.pieces and number < len(self.pieces):
            first, *rest = self.pieces[number]
            return Script([*opening, first], [Turn(rest)], seed)
        if self.pieces:
            prompt = opening + self.pieces.anywhere(generator, unseen=number >= UNSEEN)[: self._cue]
        elif self._chat and generator.random() < _CHATS:
            # A tuned model has seen questions too, so it can ask its own.
            opening, closing, stops, line_ends = self._chat
            ends = stops | {closing[0]}
            # It seldom ends one, though: after a line it rambles. So most end with their line.
            if generator.random() < _ONE_LINERS:
                ends |= line_ends
            question = [Turn([], 1, _FIRST_WORD_HEAT, ends), Turn([], _LONGEST_QUESTION, 1.0, ends)]
            answer = Turn(closing, self._length, temperature, stops)
            return Script(opening, [*question, answer], seed)
        else:
            prompt = self._manner.prompt(generator.randrange(4), generator)
        subject = Turn([], _SUBJECT_TOKENS, 1.0, self._stops)
        return Script(prompt, [subject, Turn([], self._length, temperature, self._stops)], seed)
