"""A user's module with its tokenizer, and what is known of it. PyTorch is imported to build it."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.checkpoints import Checkpoint
from dunnock.errors import DunnockError, shown
from dunnock.extras import require_extra
from dunnock.families.huggingface import generation_defaults
from dunnock.families.settings import LONGEST_CONTEXT, Settings
from dunnock.loading.identity import Found, Identity, start_token, with_tokenizers_marks
from dunnock.loading.info import ModelInfo
from dunnock.loading.own_defaults import assumed_defaults
from dunnock.loading.packs import plain
from dunnock.loading.source import Source
from dunnock.loading.tokenizers import ANY_PROJECT, choose_tokenizer, tokenizer_size_near
from dunnock.options import Integer, checked
from dunnock.text import Tokenizer
from dunnock.usercode.python_files import split_code

if TYPE_CHECKING:
    from dunnock.backends.module import Caller
    from dunnock.backends.torch import Device
    from dunnock.loading.capturing import Context, Verified


@dataclass(frozen=True)
class OwnModel:
    source: Source
    checkpoint: Checkpoint | None
    caller: "Caller"
    given_context: int | None
    tokenizer: Tokenizer
    about_tokenizer: list[str]

    def without_faulty_step(self) -> "OwnModel":
        """Building the module has tried its step on a few tokens only."""
        from dunnock.backends.module import Caller
        from dunnock.backends.module.comparing import step_against_forward

        model = self.caller.model
        try:
            if not model.stepper or (found := step_against_forward(self.caller)).agrees:
                return self
        except DunnockError:  # forward does not take that length, which says nothing of the step
            return self
        note = f"The model's step differs from its forward ({found}), so only forward is used."
        model = dataclasses.replace(model, stepper=None, assumptions=(*model.assumptions, note))
        return dataclasses.replace(self, caller=Caller(model, self.caller.threads))

    def captured(self, verified: "Verified") -> Found:
        return Found(self._identity(self.info(verified.context)), verified.plan)

    def as_it_is(self, *notes: str, leaks: bool = False, device: "Device | None" = None) -> Found:
        from dunnock.backends.module import ModuleBackend
        from dunnock.loading.capturing import context_as_it_is

        context = context_as_it_is(self.caller, self.given_context)
        backend = ModuleBackend(self.caller, context.length, leaks=leaks, device=device)
        return Found(self._identity(self.info(context, *notes)), backend)

    def info(self, context: "Context", *notes: str) -> ModelInfo:
        """All but what depends on the tokenizer."""
        model, checkpoint = self.caller.model, self.checkpoint
        named = "a live module" if self.source.is_live else self.source.model
        return ModelInfo(
            model.name,
            str(checkpoint.path if checkpoint else named),
            model.step,
            model.loss,
            plain(dict(model.settings)),
            self.caller.parameters,
            context.length,
            {},
            [*model.assumptions, *context.assumptions, *notes],
        )

    def _identity(self, info: ModelInfo) -> Identity:
        rows, about = self.caller.model.rows, self.about_tokenizer
        return identity_of(info, rows, self.tokenizer, about, self.source, self.checkpoint)


def open_own_model(source: Source, checkpoint: Checkpoint | None, threads: int | None) -> OwnModel:
    settings, given = dict(source.settings), None
    if "context" in settings:
        given = checked("The setting context", Integer(1, LONGEST_CONTEXT), settings["context"])
        settings["context"] = given
    _require_libraries(source, checkpoint)

    from dunnock.backends.module import Caller
    from dunnock.usercode.opening import open_model

    model = open_model(
        source.model,
        code=source.code,
        settings=settings,
        trust_remote_code=source.trust_remote_code,
        vocabulary=lambda: tokenizer_size_near(source.tokenizer, _place(source, checkpoint)),
    )
    if checkpoint and model.file and not os.path.samefile(model.file, checkpoint.path):
        raise DunnockError(
            f"{model.file} was saved while {checkpoint.path} was loading. Try again."
        )
    tokenizer, about = tokenizer_for(source, checkpoint, model.tokenizer, model.rows)
    return OwnModel(source, checkpoint, Caller(model, threads), given, tokenizer, about)


def _require_libraries(source: Source, checkpoint: Checkpoint | None) -> None:
    libraries, cause = ["torch"], "Running a model's code"
    if checkpoint and source.code is None:
        libraries.append("transformers")
        cause = f"A Hugging Face model of type {shown(checkpoint.settings['model_type'])}"
    require_extra(cause, "torch", *libraries)


def _place(source: Source, checkpoint: Checkpoint | None) -> Path | None:
    """The file that a tokenizer would be near."""
    if checkpoint or source.is_live:
        return checkpoint.path if checkpoint else None
    path = Path(os.path.expanduser(source.model))
    return path / "weights" if path.is_dir() else path


def tokenizer_for(
    source: Source, checkpoint: Checkpoint | None, own: object, rows: int
) -> tuple[Tokenizer, list[str]]:
    """The one that the user names, or else the code's own, or else one that is found."""
    named = own if source.tokenizer is None else source.tokenizer
    extras = checkpoint.extras if checkpoint else {}
    place = _place(source, checkpoint)
    return choose_tokenizer(named, place, rows, ANY_PROJECT, extras, _folder_of(source.code))


def _folder_of(code: str | None) -> Path | None:
    """From the words alone, since a cached capture imports nothing."""
    if code is None:
        return None
    path = Path(os.path.abspath(os.path.expanduser(split_code(code)[0])))
    if not os.path.exists(path):  # the name of a module
        return Path.cwd()
    return path if path.is_dir() else path.parent


def identity_of(
    info: ModelInfo,
    rows: int,
    tokenizer: Tokenizer,
    about_tokenizer: list[str],
    source: Source,
    checkpoint: Checkpoint | None,
) -> Identity:
    start = None
    if checkpoint and checkpoint.format == "huggingface" and source.code is None:
        settings = Settings(checkpoint, source.settings)
        own, start = generation_defaults(checkpoint, settings, rows)
        defaults, about_defaults = with_tokenizers_marks(own, tokenizer), settings.assumptions
    else:
        defaults, about_defaults = assumed_defaults(tokenizer, rows)
    assumptions = [*info.assumptions, *about_tokenizer, *about_defaults]
    info = dataclasses.replace(info, defaults=defaults, assumptions=assumptions)
    return Identity(info, tokenizer, rows, start_token(start, tokenizer, rows))
