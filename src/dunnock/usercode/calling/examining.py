"""From a module that holds its weights to one that can be called, however it was written."""

from collections.abc import Callable

import torch

from dunnock.errors import DunnockError
from dunnock.usercode.building.built import Built
from dunnock.usercode.calling.chunks import padded, required_chunk, stated_chunks
from dunnock.usercode.calling.context import checked_context, stated_context
from dunnock.usercode.calling.conventions import Call
from dunnock.usercode.calling.prober import Prober, Way, agree
from dunnock.usercode.calling.stepping import find_stepper, looped, way_of
from dunnock.usercode.guard import user_code
from dunnock.usercode.importing.stand_ins import MissingLibraryError
from dunnock.usercode.model import Stepper, UserModel
from dunnock.usercode.settings.answers import Origin

_WRAPPER = """Have a function return it inside a module like this, and name that with --code:

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids):  # [1, T] to [1, T, vocabulary]
            return self.model(ids, ...)"""


def examined(built: Built, given_context: int | None) -> UserModel:
    module, notes = built.module, list(built.assumptions)
    values = {name: each.value for name, each in built.answers.items()}
    sure = {k: v for k, v in values.items() if built.answers[k].origin is not Origin.DEFAULT}
    stated = stated_context(module, sure, built.recorded, values)
    prober = Prober(module, min(filter(None, (given_context, stated)), default=None))
    with torch.inference_mode():
        way, stepper, gap = _way_and_stepper(prober, given_context or stated)
        context, about_context = checked_context(
            prober,
            way,
            given_context or stated,
            is_given=given_context is not None,
            is_recurrent=stepper is not None or _has_recurrent_layers(module),
        )
        shortest = prober.shortest(way)
        logits, rows, about_calls = _independent(prober, way, max(shortest, min(6, context or 6)))
    if gap is not None and stepper is None:
        notes.append(
            f"The model's step method differs from its forward by up to {gap:.2g} in the logits, "
            "so only forward is used."
        )
    return UserModel(
        module,
        type(module).__name__,
        logits,
        way.reading.all_positions,
        rows,
        context,
        stepper,
        shortest,
        built.tokenizer,
        {k: v for k, v in values.items() if isinstance(v, int | float | str | None)},
        (*notes, *about_calls, *about_context),
        built.sources,
        built.file,
        built.step,
        built.loss,
        searched=built.searched,
        step_difference=gap,
    )


def _way_and_stepper(
    prober: Prober, context: int | None
) -> tuple[Way, Stepper | None, float | None]:
    """Last comes how far its step is from a whole run."""
    stepper = gap = None
    if way := prober.best_way(stated_chunks(prober.module)):
        chunk = required_chunk(prober, way, context)
        # Whole runs are kept where they can be, since they are what the steps are checked against.
        if chunk and (any_length := padded(prober, way, chunk)):
            way, chunk = any_length, None
        stepper, gap = find_stepper(prober, way, context, chunk and 2 * chunk)
        if chunk and stepper:
            return way_of(stepper), stepper, gap
    if not (way and way.sees_past) and not stepper and (stepper := looped(prober)):
        way = way_of(stepper)
    if way is None:
        raise _uncallable(prober)
    return way, stepper, gap


def _has_recurrent_layers(module: torch.nn.Module) -> bool:
    recurrent = any(isinstance(each, torch.nn.RNNBase) for each in module.modules())
    return recurrent and not any("att" in name.lower() for name, _ in module.named_modules())


def _independent(
    prober: Prober, way: Way, length: int
) -> tuple[Callable[[torch.Tensor], torch.Tensor], int, list[str]]:
    """A function whose result does not depend on earlier calls, and its number of rows."""
    notes = [way.reading.note] if way.reading.note else []
    if isinstance(way.call, Call) and way.call.masks:
        notes.append(f"The module is causal only when given {way.call.masks}, so that is passed.")
    ids = prober.ids(length)
    first = prober.run(way, ids).clone()
    try:
        with user_code():
            way(prober.ids(length, seed=2))
            remembers = not agree(first, way(ids), 1e-6)
    except DunnockError:
        remembers = True
    if remembers and not agree(first, prober.run(way, ids), 1e-6):
        notes.append("The module gives other logits each time, even in eval mode. Is dropout on?")
    prober.snapshot.restore()
    snapshot = prober.snapshot if remembers else None

    def logits(ids: torch.Tensor) -> torch.Tensor:
        if snapshot:
            snapshot.restore()
        with user_code():
            return way(ids)

    return logits, first.shape[1], notes


def _uncallable(prober: Prober) -> DunnockError:
    name = type(prober.module).__name__
    if lacking := [each for each in prober.errors if isinstance(each, MissingLibraryError)]:
        return lacking[0]
    problem = f"{name} returns nothing shaped like logits, one for each token of its vocabulary."
    if prober.errors and not prober.has_run:
        problem = str(prober.errors[0])
    return DunnockError(f"{problem}\nIf {name} must be called in a way of its own: {_WRAPPER}")
