"""What the author of a model wants to know of it. No capture is taken from the cache."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.errors import DunnockError
from dunnock.loading import Source, checked_runtime
from dunnock.loading.assembly import started
from dunnock.loading.finding import find, locate_weights, needs_code
from dunnock.loading.identity import Found
from dunnock.loading.own_model import OwnModel, open_own_model
from dunnock.loading.runtime import Runtime
from dunnock.model import Model
from dunnock.notices import notice
from dunnock.tools.findings import Finding, cost_of_bits, speed

if TYPE_CHECKING:
    from dunnock.backends.module import Caller
    from dunnock.loading.capturing import Failed, Verified


def check(source: Source, threads: int | None, bits: int | None) -> Iterator[Finding]:
    """Each finding as soon as it is known. `bits` is the width to measure, by default 8."""
    runtime = checked_runtime("native", threads, bits)
    if bits == 0:
        raise DunnockError(
            "check compares 8 or 4 bits with the weights as stored. Name one of those."
        )
    weights = locate_weights(source)
    if not isinstance(weights, Path) and needs_code(source, weights):
        yield from _of_code(open_own_model(source, weights, threads), runtime)
        return
    found = find(source, weights, runtime)
    if isinstance(weights, Path):
        lack = "A pack holds no code to compare with."
    else:
        lack = f"It runs as the {found.identity.info.family} family. --code checks your own file."
    yield Finding("engine", None, lack)
    reads = "Its plan computes one token from those before it."
    if found.identity.two_way:
        reads = "Its prompt is two-way by design. Each new token reads only those before it."
    yield Finding("causal", True, reads)
    yield Finding("step", None, "There is no code, so no step.")
    yield from _measurements(found, runtime, {})


def _of_code(own: OwnModel, runtime: Runtime) -> Iterator[Finding]:
    from dunnock.loading.capturing import Failed, captured_and_verified

    step = _step(own.caller)
    own = own.without_faulty_step()
    outcome = captured_and_verified(own.caller, own.given_context, runtime.on_cpu)
    as_it_is = own.as_it_is(leaks=isinstance(outcome, Failed) and outcome.leak)
    found = as_it_is if isinstance(outcome, Failed) else own.captured(outcome)
    for assumption in found.identity.info.assumptions:
        notice(assumption)
    context = found.identity.info.context

    if isinstance(outcome, Failed):
        yield Finding("engine", False, f"It runs only as it is, in PyTorch: {outcome.reason}.")
    else:
        agreement = outcome.agreement
        figures = {"median": agreement.median, "worst": agreement.worst, "rows": agreement.rows}
        yield Finding("engine", True, f"It matches the module: {agreement}.", figures)
    yield _causality(own.caller, context, outcome)
    yield step
    module = {"module": Model(started(as_it_is, runtime))}
    if isinstance(outcome, Failed):
        yield Finding(f"{runtime.bits or 8} bits", None, "They need a capture.")
        yield _speed_if_it_runs(module)
    else:
        yield from _measurements(found, runtime, module)


def _causality(caller: "Caller", context: int, outcome: "Verified | Failed") -> Finding:
    from dunnock.backends.module.comparing import SAME, moved_by_later_tokens
    from dunnock.loading.capturing import Failed

    failure = outcome if isinstance(outcome, Failed) else None
    figures, measured = {}, ""
    if caller.model.all_positions and context > 1:
        moved = figures["moved"] = moved_by_later_tokens(caller, context)
        measured = (
            f"When the second half of a text changes, the first half's logits move by {moved:.2g} "
            "of their spread."
        )
    if failure and failure.leak:
        return Finding("causal", False, f"{failure.reason}. {measured}".strip(), figures)
    if failure and figures.get("moved", 0) > SAME:
        return Finding("causal", False, f"{measured} The line could not be traced.", figures)
    if measured and figures["moved"] <= SAME:
        return Finding("causal", True, measured, figures)
    if failure:
        return Finding("causal", None, "It gives only its last position, so this cannot be told.")
    return Finding("causal", True, "A plan that computes one token at a time matches it.")


def _step(caller: "Caller") -> Finding:
    from dunnock.backends.module.comparing import step_against_forward

    if caller.model.stepper:
        try:
            found = step_against_forward(caller)
        except DunnockError as error:
            return Finding("step", None, f"It cannot be compared over a long text. {error}")
        summary = f"It {'agrees' if found.agrees else 'disagrees'} with forward: {found}."
        return Finding("step", found.agrees, summary, found._asdict())
    if (gap := caller.model.step_difference) is not None:
        return Finding("step", False, f"It disagrees with forward, by up to {gap:.2g} in a logit.")
    return Finding("step", None, "The module has no way to carry state from token to token.")


def _measurements(found: Found, runtime: Runtime, others: dict[str, Model]) -> Iterator[Finding]:
    exact = Model(started(found, dataclasses.replace(runtime, bits=None)))
    if found.bits:
        summary, figures = "The pack holds no wider weights to compare with.", {}
        if (mean_kl := exact.info.mean_kl) is not None:
            summary += f" When it was made, the mean KL divergence was {mean_kl:.2g} nats."
            figures["mean_kl"] = mean_kl
        yield Finding(f"{found.bits} bits", None, summary, figures)
        yield speed({f"at_{found.bits}_bits": exact})
        return
    bits = runtime.bits or 8
    narrow = Model(started(found, dataclasses.replace(runtime, bits=bits)))
    yield cost_of_bits(exact, narrow)
    yield speed({"as_stored": exact, f"at_{bits}_bits": narrow} | others)


def _speed_if_it_runs(models: dict[str, Model]) -> Finding:
    try:
        return speed(models)
    except DunnockError as error:
        return Finding("speed", None, f"It cannot be measured. {error}")
