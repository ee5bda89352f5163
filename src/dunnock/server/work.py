"""What a request asks for, as jobs for the model. Making them may take long."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from dunnock.errors import DunnockError
from dunnock.model import Chunk
from dunnock.options import Options
from dunnock.server import limits
from dunnock.server.errors import ApiError
from dunnock.server.fields import Ask
from dunnock.tools.desk import Desk, Job, News, Piece, Task, TokenLogprob

_CHUNKS_AT_ONCE = 256  # so that a long backlog never holds up the event loop


class Echo(NamedTuple):
    """Of a prompt's tokens. Both are empty unless log-probabilities are wanted."""

    logprobs: list[TokenLogprob]  # once its scoring has run
    offsets: list[int]


class Work:
    """Choice `i * per_prompt + j` is candidate j of prompt i."""

    def __init__(self, desk: Desk, ask: Ask) -> None:
        self.ask = ask
        limits.check_lists(ask.options)
        given = _with_samples(desk, ask)
        self.options = options = desk.options(given)
        limits.check_options(options, len(ask.prompts) or 1)
        self.per_prompt = _choices_per_prompt(ask, options)
        self.tasks = _tasks(desk, ask, given, options)
        self.scorings: list[Job] = []
        self.echoes: list[Echo] = []
        if ask.echo:
            self._echo_prompts(desk)
        self._selects = self.per_prompt < options.samples
        self.news: News = deque()
        news = self.news if ask.stream and not self._selects else None
        self.requests = [desk.request(task, news, n) for n, task in enumerate(self.tasks)]
        self.is_live = news is not None and not self.requests[0].is_ranked
        self.prompt_tokens = sum(len(task.prompt) for task in self.tasks)
        self.completion_tokens = 0
        self._begun: set[int] = set()

    def _echo_prompts(self, desk: Desk) -> None:
        if self.options.logprobs is None:
            self.echoes = [Echo([], [])] * len(self.tasks)
            return
        for prompt, task in zip(self.ask.prompts, self.tasks, strict=True):
            job, logprobs = desk.scoring(task)
            self.scorings.append(job)
            self.echoes.append(Echo(logprobs, desk.offsets(prompt, task)))

    @property
    def has_backlog(self) -> bool:
        return len(self.news) >= _CHUNKS_AT_ONCE

    def fresh(self) -> Iterator[tuple[int, Piece]]:
        """What has come since the last call, by choice. Tokens that came together are joined."""
        runs: list[tuple[int, list[Chunk]]] = []
        growing: dict[int, list[Chunk]] = {}
        for _ in range(min(len(self.news), _CHUNKS_AT_ONCE)):
            prompt, chunk = self.news.popleft()
            index = prompt * self.per_prompt + chunk.sample
            if index in growing and (chunk.text or chunk.tokens):
                growing[index].append(chunk)
                continue
            runs.append((index, run := [chunk]))
            if index in self._begun:
                growing[index] = run
            self._begun.add(index)
        for index, run in runs:
            piece = self.requests[index // self.per_prompt].piece(run)
            self.completion_tokens += len(piece.tokens)
            # A text that was dropped, because another failed, has no end to report.
            if not piece.completion or piece.completion.finish_reason != "cancelled":
                yield index, piece

    def wholes(self) -> Iterator[tuple[int, Piece]]:
        """Every choice, once the jobs are done. Beams may end with fewer texts than were asked."""
        for prompt, request in enumerate(self.requests):
            pieces = request.wholes()
            drawn = pieces if self.options.beams == 1 else pieces[: self.per_prompt]
            self.completion_tokens += sum(len(piece.tokens) for piece in drawn)
            if self._selects and not request.is_ranked:
                pieces.sort(key=_mean_logprob, reverse=True)
            yield from enumerate(pieces[: self.per_prompt], prompt * self.per_prompt)


def _mean_logprob(piece: Piece) -> float:
    assert piece.completion
    return piece.completion.score / max(len(piece.tokens) + bool(piece.stop_logprob), 1)


def _with_samples(desk: Desk, ask: Ask) -> dict[str, Any]:
    """The options, with enough samples for `n` and `best_of`."""
    given, n = dict(ask.options), ask.n or 1
    if ask.best_of is not None and given.setdefault("samples", ask.best_of) != ask.best_of:
        raise ApiError("best_of and samples differ. Give one.", "best_of")
    if ask.best_of is not None and ask.best_of > n and ask.stream:
        raise ApiError("best_of cannot be streamed. Drop one of them.", "best_of")
    if ask.n and "samples" not in given and given.get("beams", 1) == 1:
        options = desk.options(given)
        if options.rank is None or options.samples < n:
            given["samples"] = n
    return given


def _choices_per_prompt(ask: Ask, options: Options) -> int:
    if ask.n is None:
        return options.samples if options.rank is None and ask.best_of is None else 1
    if ask.n > (candidates := max(options.samples, options.beams)):
        name = "beams" if options.beams > 1 else "best_of" if ask.best_of else "samples"
        raise ApiError(f"n is {ask.n}, but {name} gives only {candidates}. Raise {name}.", "n")
    return ask.n


def _tasks(desk: Desk, ask: Ask, given: dict[str, Any], options: Options) -> list[Task]:
    if ask.echo and ask.prefill:
        raise ApiError("echo and prefill conflict. Give only one of them.", "prefill")
    param = "messages" if ask.is_chat else "prompt"
    if ask.is_chat:
        length = sum(len(text) for message in ask.messages for text in message.values())
        limits.check_characters(param, [length], desk.context)
        tasks = [desk.chat_task(ask.messages, given)]
    else:
        template = options.template or "{prompt}"
        copies = template.count("{prompt}")
        texts = [prompt for prompt in ask.prompts if isinstance(prompt, str)]
        lengths = [len(template) + copies * len(text) for text in texts]
        limits.check_characters(param, lengths, desk.context)
        tasks = desk.tasks(ask.prompts, given)
    lengths = [len(task.prompt) + (len(ask.prefill) or len(task.healed)) for task in tasks]
    limits.check_prompts(param, lengths, options, desk.context, echo=ask.echo)
    try:
        return [desk.begun_with(task, ask.prefill) for task in tasks]
    except DunnockError as error:
        raise ApiError(f"In prefill: {error}", "prefill") from None
