"""From a user's module to a verified plan, or to the reason why there is none."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dunnock.backends.module.calls import Caller
from dunnock.backends.module.comparing import SAME, distances, moved_by_later_tokens
from dunnock.backends.protocol import Backend
from dunnock.errors import DunnockError
from dunnock.families.settings import LONGEST_CONTEXT
from dunnock.loading.running import new_scheduler
from dunnock.loading.verification import Agreement, verify
from dunnock.notices import logger
from dunnock.plan import Plan
from dunnock.plan.passes import optimise
from dunnock.usercode.model import ASSUMED_CONTEXT, UserModel

if TYPE_CHECKING:
    from dunnock.capture import Captured

_LONGEST_UNASKED = 4096
_MOST_LOGITS = 1 << 28  # that a run of the module gives, unless the user asks for that context
_VERIFIED_IF_UNLIMITED = 400

_ASSUMPTION = (
    f"Neither the files nor the module record a context, so it is taken as {ASSUMED_CONTEXT}. If "
    "the model was trained on another length, pass --set context=N."
)


@dataclass(frozen=True)
class Context:
    length: int
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verified:
    plan: Plan
    context: Context
    agreement: Agreement


@dataclass(frozen=True)
class Failed:
    reason: str  # a clause
    leak: bool = False
    """Whether it is because a position reads later tokens."""


def captured_and_verified(caller: Caller, given: int | None, backend: Backend) -> Verified | Failed:
    """`given` is the user's own choice of context."""
    from dunnock.capture import Refusal, capture

    model = caller.model
    length = given or min(model.context or ASSUMED_CONTEXT, _longest(model))
    logger.info("Capturing %s, and checking the capture against it.", model.name)
    try:
        with caller.on_threads():
            captured = capture(model, length)
        plan = optimise(Plan({"logits": captured.logits}))
        context, length = _context_of(captured, model, given, length)
        scheduler = new_scheduler(plan, backend, length)
        agreement = verify(plan, scheduler, caller, length, captured.compared)
    except Refusal as refusal:
        if refusal.leak and model.all_positions and moved_by_later_tokens(caller, length) <= SAME:
            return Failed(str(refusal.without_leak()))
        return Failed(str(refusal), refusal.leak)
    except DunnockError as error:  # the module's own, at a length that it does not take
        fails = f"it fails on a text of up to {length} tokens (--set context=N tries shorter ones)"
        return Failed(_clause(f"{fails}. {error}"))
    except Exception as error:  # code can do anything, and the module may well run as it is
        logger.debug("The capture failed.", exc_info=True)
        return Failed(_clause(f"its capture failed with {type(error).__name__}: {error}"))
    if not agreement.matches:
        return Failed(f"its capture does not match it ({agreement})")
    return Verified(plan, context, agreement)


def _clause(reason: object) -> str:
    return str(reason).rstrip(". \n")


def _longest(model: UserModel) -> int:
    fitting = 1 << (_MOST_LOGITS // model.rows).bit_length() - 1
    return max(min(fitting, _LONGEST_UNASKED), ASSUMED_CONTEXT)


def _context_of(
    captured: "Captured", model: UserModel, given: int | None, recorded: int
) -> tuple[Context, int]:
    """The plan's context, and how much of that to verify. `recorded` is what capture was given."""
    wanted = given or model.context
    if not captured.attends and captured.context is None:
        if model.stepper or not wanted:
            context = given or LONGEST_CONTEXT
            return Context(context), min(context, _VERIFIED_IF_UNLIMITED)
        return Context(min(wanted, LONGEST_CONTEXT)), min(wanted, _longest(model))
    # Even with no table, a window that is longer than the recording would go unseen.
    length = min(recorded, captured.context or recorded)
    if not wanted and length == ASSUMED_CONTEXT:
        return Context(length, (_ASSUMPTION,)), length
    if length == wanted:
        return Context(length), length
    way_out = f" --set context=N chooses up to {wanted}." if length == recorded else ""
    shortened = f"The model is captured and verified to a context of {length} only.{way_out}"
    return Context(length, (shortened,)), length


def context_as_it_is(caller: Caller, given: int | None) -> Context:
    """That of a module which runs uncaptured."""
    model = caller.model
    if given is None and model.stepper and _ignores_position(caller):
        return Context(LONGEST_CONTEXT)
    if length := given or model.context:
        return Context(min(length, LONGEST_CONTEXT))
    return Context(ASSUMED_CONTEXT, (_ASSUMPTION,))


def _ignores_position(caller: Caller) -> bool:
    """If so, its step has no table of positions to outgrow."""
    early, _ = caller.steps([0, 0], 2)
    try:
        late, _ = caller.steps([0, 0], 2, start=caller.model.context or ASSUMED_CONTEXT)
    except Exception:
        return False
    return bool(distances(late, early).max() <= SAME)
