"""The steps of `load`. Whatever can be refused is refused before any matrix is packed."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError
from dunnock.loading.drafters import Drafters, Running
from dunnock.loading.finding import find, locate_weights
from dunnock.loading.identity import Found
from dunnock.loading.info import ModelInfo
from dunnock.loading.narrowing import at_width
from dunnock.loading.own_code import UncapturedError
from dunnock.loading.packs import as_stored
from dunnock.loading.running import speaker_and_plan
from dunnock.loading.runtime import Runtime, checked_runtime
from dunnock.loading.source import Source
from dunnock.notices import notice
from dunnock.plan import Plan
from dunnock.store import Stored, open_head


@dataclass(frozen=True)
class Loaded:
    speaker: Speaker
    info: ModelInfo
    backend: str
    how: str  # the weights' width and the back end, in a few words


def assemble(source: Source, runtime: Runtime) -> Loaded:
    return started(find(source, locate_weights(source), runtime), runtime, source.code)


def started(found: Found, runtime: Runtime, code: str | None = None) -> Loaded:
    if runtime.device and isinstance(found.body, Plan) and (bits := found.bits or runtime.bits):
        notice(  # before a calibration, which the user may then care to stop
            f"The torch back end widens {bits}-bit weights again, so they save it neither time nor "
            "memory. The dtype bfloat16 does."
        )
    found = at_width(found, runtime)
    backend = runtime.runner if isinstance(found.body, Plan) else found.body
    width = f"{found.bits} bits" if found.bits else "as stored"
    how = f"{width}, {backend.description}"
    speaker, plan = speaker_and_plan(found, runtime)
    drafters = Drafters(Running(found.identity, runtime, plan, speaker.scheduler, code))
    speaker = dataclasses.replace(speaker, drafters=drafters)
    return Loaded(speaker, found.identity.info, backend.name, how)


def prepare(source: Source, bits: int | None, draft: Path | None = None) -> Stored:
    """All that a pack holds: the final plan at its width, the facts and the tokenizer."""
    runtime = checked_runtime("native", bits=bits)
    try:
        found = find(source, locate_weights(source), runtime)
    except UncapturedError as error:
        raise DunnockError(
            f"{error.problem} A pack holds no code, so this model cannot be packed; `dunnock run` "
            "runs it as it is."
        ) from None
    found = at_width(found if draft is None else _with_head(found, draft), runtime)
    assert isinstance(found.body, Plan)
    return as_stored(found.identity, found.body)


def _with_head(found: Found, path: Path) -> Found:
    from dunnock.loading.draft_heads import check_head

    if (head := open_head(path)) is None:
        raise DunnockError(f"{path} is no draft head. Name a file from `dunnock train-draft`.")
    check_head(head, str(path), found.identity, found.body)
    return Found(dataclasses.replace(found.identity, draft_head=head), found.body)
