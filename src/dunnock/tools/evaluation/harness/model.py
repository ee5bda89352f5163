"""The model that the harness calls. It makes the choices of the harness's Hugging Face model."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import simple_parse_args_string

from dunnock.decoding.speaker import Task
from dunnock.errors import DunnockError, listed, shown, suggestion
from dunnock.loading import LONGEST_CONTEXT
from dunnock.model import Model, load
from dunnock.notices import Progress, notice
from dunnock.options import Flag, Integer, Kind, checked
from dunnock.tools.evaluation.harness.generation import options_of, texts_of
from dunnock.tools.evaluation.harness.prompts import Prompts
from dunnock.tools.evaluation.harness.scores import scores_of
from dunnock.tools.evaluation.windows import LONGEST_RECURRENT_RUN, carries_state

NAME = "dunnock"
_OWN_ARGUMENTS: dict[str, Kind] = {
    "max_length": Integer(1, LONGEST_CONTEXT),
    "add_bos_token": Flag(),
}
_ARGUMENTS = ("pretrained", *list(inspect.signature(load).parameters)[1:], *_OWN_ARGUMENTS)
_BATCH_SIZES = ("batch_size", "max_batch_size")


@register_model(NAME)
class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self, model: Model, max_length: int | None = None, add_bos_token: bool | None = None
    ) -> None:
        super().__init__()
        self._model, self._speaker = model, (speaker := model._speaker)
        self._prompts = Prompts(speaker, add_bos_token)
        longest = LONGEST_RECURRENT_RUN if carries_state(speaker) else speaker.context
        self.max_length = max_length or longest
        if self.max_length > speaker.context:
            raise DunnockError(
                f"max_length is {max_length}, and the context is {speaker.context}. Lower it."
            )

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        """`additional_config` has the harness's flags, and has them even if they are not given."""
        given = {k: v for k, v in (additional_config or {}).items() if v is not None} | {**arg_dict}
        if {str(given.pop(name, 1)) for name in _BATCH_SIZES} - {"1", "auto"}:
            notice("A batch size is not needed: Dunnock fills its own batch.")
        for name in sorted(given.keys() - set(_ARGUMENTS)):
            raise DunnockError(
                f"The model {NAME} has no argument {shown(name)}.{suggestion(name, _ARGUMENTS)} "
                f"It takes {listed(_ARGUMENTS, len(_ARGUMENTS))}."
            )
        if "pretrained" not in given:
            raise DunnockError("Name the model, as in --model_args pretrained=MODEL.")
        own = {
            k: checked(k, kind, given.pop(k)) for k, kind in _OWN_ARGUMENTS.items() if k in given
        }
        return cls(load(str(given.pop("pretrained")), **given), **own)

    def get_model_info(self) -> dict[str, object]:
        """It goes into the file of results."""
        info = self._model.info
        facts = {"file": info.file, "step": info.step, "num_parameters": info.parameters}
        return {f"model_{name}": fact for name, fact in (facts | {"bits": info.bits}).items()}

    @property
    def eot_token_id(self) -> int:
        end = self._speaker.tokenizer.end_token
        return self._prompts.prefix if end is None else end

    @property
    def prefix_token_id(self) -> int:
        return self._prompts.prefix

    @property
    def tokenizer_name(self) -> str:
        return self._prompts.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise DunnockError(
                "Only a model's default chat template is read. Give --apply_chat_template no name."
            )
        return self._speaker.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._prompts.chat(chat_history, is_begun=not add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        prompts = self._prompts
        try:
            return prompts.plain(string) if add_special_tokens is False else prompts.opened(string)
        except DunnockError as error:
            raise DunnockError(f"In the request {shown(string)}: {error}") from None

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        scored = []
        for (_context, text), context, tokens in requests:
            # A text that merges wholly into the context's last token must not come free.
            tokens = tokens or self.tok_encode(text, add_special_tokens=False)
            scored.append(((context or [self.prefix_token_id]) + tokens, len(context) or 1))
        self._note_cut(sum(len(ids) - 1 > self.max_length for ids, _first in scored), len(scored))
        results, scores = [], scores_of(self._speaker, scored, self.max_length, are_prompted=True)
        for request, result in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], result)
            results.append(result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        documents = [(self._prompts.document(request.args[0]), 1) for request in requests]
        totals, scores = (
            [],
            scores_of(self._speaker, documents, self.max_length, are_prompted=False),
        )
        for request, (total, _) in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
            totals.append(total)
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        speaker, were_cut = self._speaker, []

        def task_of(number: int, request: Any) -> Task:
            context, keys = request.args
            try:
                ids = self.tok_encode(context) or [self.prefix_token_id]
                options = options_of(speaker, keys, len(ids), number)
                # Where the answer alone may fill the context, as in many small models, it slides.
                room = max(self.max_length - options["max_tokens"], 0) or self.max_length
                were_cut.append(len(ids) > room)
                return speaker.tasks([ids[-room:]], options)[0]
            except DunnockError as error:
                raise DunnockError(f"In the task {request.task_name}: {error}") from error

        texts, tasks = [], (task_of(*each) for each in enumerate(requests))
        with Progress("Answering", len(requests)) as progress:
            for text, request in zip(texts_of(speaker, tasks), requests, strict=True):
                self.cache_hook.add_partial("generate_until", request.args, text)
                texts.append(text)
                progress.reach(len(texts))
        self._note_cut(sum(were_cut), len(requests))
        return texts

    def _note_cut(self, count: int, total: int) -> None:
        if count:
            notice(
                f"{count:,} of {total:,} requests do not fit in {self.max_length:,} tokens, and "
                "lose their start."
            )
