"""A model as decoding sees it, and the checks that turn a caller's arguments into a task."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dunnock._native import Isa
from dunnock.decoding.sampler import Pipeline
from dunnock.engine import Scheduler
from dunnock.errors import DunnockError, shown
from dunnock.notices import notice
from dunnock.options import SEEDS, Options, checked_options, resolve
from dunnock.text import Template, Tokenizer
from dunnock.text.chat import ChatFormat, chat_format, checked_messages
from dunnock.text.streams import shared_length
from dunnock.text.tokenizer import check_prompt, checked_ids

if TYPE_CHECKING:
    from dunnock.decoding.constraints import Constraint
    from dunnock.decoding.drafting.drafter import Drafting
    from dunnock.decoding.drugs import Doses

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Task:
    """One prompt, and its options with every name resolved."""

    prompt: list[int]
    options: Options
    seed: int
    stop_tokens: frozenset[int]
    pipeline: Pipeline
    text: Callable[[], str]  # the prompt as the caller gave it, for ranking
    constraint: "Constraint | None"  # at the start of the text; it is never advanced
    healed: list[int]  # the end of the prompt, which was taken off for the model to spell again
    doses: "Doses | None"
    drafting: "Drafting | None"
    begun: int = 0  # how many of the prompt's last tokens are the start of the answer


@dataclass(frozen=True)
class Speaker:
    scheduler: Scheduler
    isa: Isa
    tokenizer: Tokenizer
    rows: int  # ids that the model accepts
    context: int
    defaults: Mapping[str, Any]
    start_token: int | None
    two_way: bool  # whether the tokens of a prompt all see each other
    causal_only: bool = False  # whether they never can, as in a recurrent model
    drafters: "Callable[[Any], Drafting] | None" = None  # given the draft option

    @property
    def vocabulary(self) -> int:
        """The ids that can be generated: surplus rows have no text."""
        return min(self.rows, self.tokenizer.size)

    def template(self, options: Options) -> Template:
        return Template(options.template or "{prompt}", self.tokenizer, self.rows)

    def tasks(self, prompts: Sequence[Prompt], given: Mapping[str, object]) -> list[Task]:
        task_of, tasks = self.task_maker(given), list[Task]()
        for index, prompt in enumerate(prompts):
            try:
                task = task_of(prompt)
            except DunnockError as error:
                where = f"Prompt {index} of the batch: " if len(prompts) > 1 else ""
                raise DunnockError(f"{where}{error}") from error.__cause__
            if index:
                task = dataclasses.replace(task, seed=(task.seed + index) % SEEDS)
            tasks.append(task)
        return tasks

    def task_maker(self, given: Mapping[str, object]) -> Callable[[Prompt], Task]:
        """Checks the options. Its tasks share a seed, a pipeline and a compiled constraint."""
        options = resolve(given, self.defaults)
        if given.get("rank") is not None and options.beams == options.samples == 1:
            notice("There is only one candidate to rank. Ask for more with beams or samples.")
        template = self.template(options)
        seed = random.SystemRandom().getrandbits(32) if options.seed is None else options.seed
        stops = frozenset(self._ids_of("stop_tokens", options.stop_tokens))
        if options.ignore_eos:
            stops = frozenset()
        bans = [n for n in self._ids_of("ban_tokens", options.ban_tokens) if n < self.vocabulary]
        pipeline = Pipeline(
            self.isa,
            options,
            self.tokenizer,
            vocabulary=self.vocabulary,
            bans=bans,
            bias=self._bias(options.logit_bias or {}),
            stop_tokens=stops,
        )
        constraint, doses = self._constraint(options, stops, pipeline.banned), self._doses(options)
        drafting = self._drafting(options)
        avoided = {*stops, *pipeline.banned}

        def task_of(prompt: Prompt) -> Task:
            if given.get("template") is not None and not isinstance(prompt, str):
                raise DunnockError(
                    "A template needs a prompt of text, as token ids are fed exactly as given. "
                    "Pass text, or drop the template."
                )
            ids = self._or_start(self._prompt_ids(prompt, template))
            self._check_length(ids, options)
            fed, own = self._healed(ids, constraint and constraint.after(ids), options, avoided)
            text = functools.partial(self._as_text, prompt if isinstance(prompt, str) else ids)
            healed = ids[len(fed) :]
            return Task(fed, options, seed, stops, pipeline, text, own, healed, doses, drafting)

        return task_of

    def _bias(self, biases: Mapping[int | str, float]) -> dict[int, float]:
        ids = self._ids_of("logit_bias", list(biases))
        if len(set(ids)) < len(ids):
            raise DunnockError("logit_bias names one token twice. Give each token once.")
        return {n: by for n, by in zip(ids, biases.values(), strict=True) if n < self.vocabulary}

    def _constraint(
        self, options: Options, stops: frozenset[int], bans: list[int]
    ) -> "Constraint | None":
        if (options.grammar, options.regex, options.json_schema) == (None, None, None):
            return None
        from dunnock.decoding.constraints import compiled

        return compiled(options, self.tokenizer, self.vocabulary, stops, bans)

    def _healed(
        self, ids: list[int], constraint: "Constraint | None", options: Options, avoided: set[int]
    ) -> "tuple[list[int], Constraint | None]":
        if not options.heal:
            return ids, constraint
        from dunnock.decoding.constraints import healed

        return healed(ids, constraint, self.tokenizer, self.vocabulary, avoided=avoided)

    def _doses(self, options: Options) -> "Doses | None":
        if not options.drugs:
            return None
        from dunnock.decoding.drugs import Doses

        return Doses(options, self.scheduler)

    def _drafting(self, options: Options) -> "Drafting | None":
        if options.draft is None:
            return None
        assert self.drafters is not None, "only a speaker that serves a user is asked for drafts"
        return self.drafters(options.draft)

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.tokenizer.decode([token for token in prompt if token < self.tokenizer.size])

    @functools.cached_property
    def _chat_format(self) -> ChatFormat:
        found = chat_format(self.tokenizer, self.template(resolve({}, self.defaults)).opening)
        if found.notice:
            notice(found.notice)
        return found

    def chat_task(self, messages: object, given: Mapping[str, object]) -> Task:
        return self.chat_task_maker(given)(messages)

    def chat_task_maker(self, given: Mapping[str, object]) -> Callable[[object], Task]:
        """The format's ends of a turn join the model's own defaults."""
        if given.get("template") is not None:
            raise DunnockError("A chat has its own format, so takes no template. Drop that option.")
        form = self._chat_format
        ends = {
            "stop_tokens": (*self.defaults.get("stop_tokens", ()), *form.stop_tokens),
            "stop": (*self.defaults.get("stop", ()), *form.stop),
        }
        speaker = dataclasses.replace(self, defaults={**self.defaults, **ends})
        if stops := checked_options(given).get("stop"):  # a turn still ends where it ends
            given = {**given, "stop": (*stops, *form.stop)}
        task_of = speaker.task_maker(given)

        def reply_to(messages: object) -> Task:
            checked = checked_messages(messages)
            task = task_of(self._known(form.encode(checked)))
            return dataclasses.replace(task, text=lambda: checked[-1]["content"])

        return reply_to

    def begun_with(self, task: Task, start: object) -> Task:
        """The task as it would stand had the model written these tokens."""
        tokens = checked_ids(start, self.vocabulary)
        if not tokens:
            return task
        if constraint := task.constraint and task.constraint.copy():
            from dunnock.decoding.constraints.lexicon import holds

            for index, token in enumerate(tokens):
                is_over = constraint.is_finished or token in task.stop_tokens
                if is_over or not ((mask := constraint.allowed()) is None or holds(mask, token)):
                    raise DunnockError(
                        f"The constraint does not allow {self.tokenizer.decode([token])!r}, token "
                        f"{token}, at place {index} of the answer. Begin it otherwise."
                    )
                constraint.advance(token)
        return dataclasses.replace(
            task, prompt=task.prompt + tokens, constraint=constraint, healed=[], begun=len(tokens)
        )

    def scored_ids(self, text: Prompt, prompt: Prompt) -> tuple[list[int], list[int]]:
        """What precedes a text that is to be scored, and the text's own ids."""
        template = self.template(resolve({}, self.defaults))
        before = self._prompt_ids(prompt, template)
        if not isinstance(text, str):
            tokens = checked_ids(text, self.vocabulary)
        elif isinstance(prompt, str) and template.is_continuation:
            # Encoded together, a text gets no dummy space, and merges as in training. A token
            # that spans the join counts as the text's.
            whole = self._known(template.encode(prompt + text))
            shared = shared_length(before, whole)
            before, tokens = whole[:shared], whole[shared:]
        else:
            check_prompt(text)
            tokens = self._known(self.tokenizer.encode_part(text, first=False))
        if not before and self.start_token is None:
            before, tokens = tokens[:1], tokens[1:]  # nothing predicts the first token
        if not tokens:
            raise DunnockError("There is nothing to score. Give a longer text.")
        return self._or_start(before), tokens

    def _prompt_ids(self, prompt: Prompt, template: Template) -> list[int]:
        if isinstance(prompt, str):
            return self._known(template.encode(prompt))
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise DunnockError(f"A prompt is text or a list of token ids, not {shown(prompt)}.")
        return checked_ids(prompt, self.rows)

    def _or_start(self, ids: list[int]) -> list[int]:
        if ids:
            return ids
        if self.start_token is None:
            raise DunnockError(
                "The prompt is empty, and this model has no start token to begin from. "
                "Give it at least one token."
            )
        return [self.start_token]

    def _known(self, ids: list[int]) -> list[int]:
        """Checks ids from the tokenizer, which may be larger than the model."""
        if ids and (largest := max(ids)) >= self.rows:
            raise DunnockError(
                f"The text has {self.tokenizer.decode([largest])!r}, token {largest}, but the "
                f"model has only {self.rows} tokens. Use the tokenizer that it was trained with."
            )
        return ids

    def _check_length(self, ids: list[int], options: Options) -> None:
        if options.overflow == "stop" and len(ids) > self.context:
            raise DunnockError(
                f"The prompt has {len(ids)} tokens, and the context is {self.context}. Shorten it, "
                'or set overflow to "slide" or "crop".'
            )

    def _ids_of(self, option: str, tokens: Sequence[int | str]) -> list[int]:
        try:
            ids = [
                self.tokenizer.token_id(each) if isinstance(each, str) else each for each in tokens
            ]
            return checked_ids(ids, max(self.rows, self.tokenizer.size))
        except DunnockError as error:
            raise DunnockError(f"In {option}: {error}") from None
