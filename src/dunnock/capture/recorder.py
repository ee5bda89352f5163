"""Runs a module with every PyTorch op on its way past, and labels what depends on the tokens."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from dunnock.capture.recording.control import is_harmless
from dunnock.capture.recording.guards import Guards
from dunnock.capture.recording.labels import Labels, single, uniform
from dunnock.capture.recording.shadows import Shadows
from dunnock.capture.recording.trace import Operand, Trace
from dunnock.capture.refusal import Refusal, Site, current_site
from dunnock.capture.rules import REWRITES, RULES, Call, hashes
from dunnock.capture.rules.elementwise import in_real_parts
from dunnock.usercode.model import UserModel

_READS = ("_local_scalar_dense", "equal", "item", "is_nonzero")
_USE_GUARDS = ("index_put", "index_add", "index_copy", "scatter", "sort", "argsort")
_ANY_TYPE = ("clone", "copy_", "zeros_like", "new_zeros")
_NOT_TAKEN_APART = ("layer_norm", "rms_norm", "log_sigmoid", "isfinite", "one_hot")


class Manner(NamedTuple):
    """How a module is run."""

    by_steps: bool = False  # through its own step, and not `forward`
    once_per_token: bool = False  # whether a token that pretends to choose an expert does so once


def record(model: UserModel, length: int, manner: Manner, tick: Callable[[], object]) -> Trace:
    """One run over `length` tokens. `tick` is called for each of the module's ops."""
    module = model.module
    weights = itertools.chain(module.parameters(), module.buffers())
    lasting = {tensor.untyped_storage().data_ptr() for tensor in weights}
    trace = Trace(length, lasting, once_per_token=manner.once_per_token)
    recorder = _Recorder(trace, tick)
    with torch.inference_mode(), _without_fast_path():
        ids = _ids(model, length)
        tokens = trace.add_node(1, [], lambda builder, _: builder.token())
        labels = single(np.full((1, 1), tokens.first), np.arange(length)[None])
        recorder.shadows.write(ids, labels)
        try:
            with _Reads(recorder), recorder:
                logits = _run(model, ids, manner)
        except Exception as error:
            if trace.routing is None:
                raise
            raise PretenceError(trace.site) from error
        trace.logits = _logits_operand(trace, logits, recorder.shadows.read(logits))
    return trace


class PretenceError(Refusal):
    def __init__(self, site: Site) -> None:
        super().__init__("hands tokens to experts in a way that cannot be followed", site)


def count_ops(model: UserModel, length: int, manner: Manner) -> int:
    """About how many ticks a recording will give, found at a small part of its cost."""
    with torch.inference_mode(), _without_fast_path(), _Counter() as counter:
        _run(model, _ids(model, length), manner)
    return int(counter.count)


class _Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # shielding the mode from the compiler would import it, which takes seconds


class _Counter(_Mode):
    count = 0

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += 1
        return op(*arguments, **(options or {}))


def _ids(model: UserModel, length: int) -> torch.Tensor:
    return torch.randint(model.rows, (1, length), generator=torch.Generator().manual_seed(0))


def _run(model: UserModel, ids: torch.Tensor, manner: Manner) -> torch.Tensor:
    return model.stepper.logits(ids) if model.stepper and manner.by_steps else model.logits(ids)


def _logits_operand(trace: Trace, logits: torch.Tensor, labels: Labels) -> Operand:
    operand = Operand(tuple(logits.shape[1:]))
    try:
        trace.require_unmarked(labels)
        values = logits.float().numpy() if labels.position.min() < 0 else None
        positions = np.arange(trace.length - len(logits), trace.length)
        operand.add(positions, labels.column, labels.position, values)
    except Refusal as refusal:
        trace.refusal = trace.refusal or refusal
    return operand


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    """It would hide `nn.MultiheadAttention` in one op."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _tensors(*things: object) -> Iterator[torch.Tensor]:
    for thing in things:
        if isinstance(thing, torch.Tensor):
            yield thing
        elif isinstance(thing, list | tuple):
            yield from _tensors(*thing)


class _Recorder(_Mode):
    def __init__(self, trace: Trace, tick: Callable[[], object]) -> None:
        super().__init__()
        self.shadows = Shadows()
        self._trace = trace
        self._tick = tick
        self._guards = Guards()
        self._with_sinks: Any = WeakIdKeyDictionary()
        self._products: Any = WeakIdKeyDictionary()
        self._depth = 0  # of ops that are being taken apart

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        tensors = list(_tensors(arguments, *options.values()))
        name = op.overloadpacket.__name__
        if not self._depth:
            self._tick()
        guarded = next((x for x in tensors if self._guards.of(x)), None)
        pretends = guarded is not None and name.startswith(_USE_GUARDS + _READS)
        if pretends or any(tensor in self.shadows for tensor in tensors):
            result = self._labelled(op, name, arguments, options, tensors)
        else:
            result = op(*arguments, **options)
        if guarded is not None and not pretends:
            for tensor in _tensors(result):
                self._guards.pass_on(guarded, tensor)
        return result

    def _labelled(
        self, op: Any, name: str, arguments: Any, options: Any, tensors: list[torch.Tensor]
    ) -> Any:
        if not self._depth:
            self._trace.site = current_site(name)
        call = Call(
            self._trace, self.shadows, self._guards, self._with_sinks, self._products, op, name
        )
        self._depth += 1
        try:
            result = self._recorded(call, arguments, options, tensors)
        except Refusal as refusal:
            result = self._refused(call, arguments, options, tensors, refusal)
        except Exception as error:  # if it is the op's own, running the op raises it again
            reason = f"is used in a way that cannot be recorded ({type(error).__name__}: {error})"
            result = self._refused(call, arguments, options, tensors, Refusal(reason))
        finally:
            self._depth -= 1
        hashes.follow(call, arguments, result)
        return result

    def _recorded(self, call: Call, arguments: Any, options: Any, tensors: list[Any]) -> Any:
        op, name = call.op, call.name
        is_complex = any(x.is_complex() for x in tensors) or name in ("complex", "polar")
        is_complex |= bool(options.get("dtype")) and options["dtype"].is_complex
        composite = op._can_decompose() and name not in _NOT_TAKEN_APART
        if name in _READS:
            for tensor in tensors:
                self.note_read(tensor)
            return op(*arguments, **options)

        with self:
            result = NotImplemented
            if composite and not _is_whole(name):
                result = op.decompose(*arguments, **options)
            if result is NotImplemented and is_complex:
                result = in_real_parts(call, *arguments, **options)
            if result is NotImplemented and name in REWRITES:
                result = REWRITES[name](call, *arguments, **options)
        if result is not NotImplemented:
            return result

        if name in RULES and "out" not in options and (not is_complex or name in _ANY_TYPE):
            call.result = op(*arguments, **options)
            labels = RULES[name](call, *arguments, **options)
            every = [labels] if isinstance(labels, Labels) else labels
            for tensor, own in zip(_tensors(call.result), every, strict=True):
                self.shadows.write(tensor, own)
            return call.result
        if not composite and (
            op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
        ):
            return op(*arguments, **options)
        with self:
            if composite:
                return op.decompose(*arguments, **options)
            if "out" in options:
                target = options["out"]
                rest = {key: value for key, value in options.items() if key != "out"}
                return target.copy_(op.overloadpacket(*arguments, **rest))
            if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
                return arguments[0].copy_(getattr(torch.ops.aten, name[:-1])(*arguments, **options))
            if op in decomposition_table and not is_complex and op.namespace == "aten":
                return decomposition_table[op](*arguments, **options)
        raise Refusal("is not supported")

    def _refused(
        self, call: Call, arguments: Any, options: Any, tensors: list[Any], refusal: Refusal
    ) -> Any:
        """The op's result, marked. The first cause is passed on, as it is the one to mend."""
        result = call.op(*arguments, **options) if call.result is None else call.result
        with contextlib.suppress(Refusal):
            for tensor in tensors:
                refusal = self._trace.refusal_in(self.shadows.read(tensor).position) or refusal
        mark = self._trace.mark(refusal)
        for tensor in _tensors(result):
            self.shadows.write(tensor, uniform(tensor.ndim + tensor.is_complex(), mark))
        return result

    def note_read(self, tensor: torch.Tensor) -> None:
        # Indices that pretend may be read to hand tokens to experts, but not to find a token.
        pretends = self._guards.of(tensor) is not None and self._trace.routing is None
        is_plain = not self.shadows.has_labels(tensor)
        if not pretends and (is_plain or self._trace.is_tally(self.shadows.read(tensor))):
            return
        site = current_site("reading a tensor's value")
        if not is_harmless(site, tensor.is_floating_point()):
            reason = "in Python lets the tokens steer the code"
            refusal = Refusal(reason, site)
            earlier = self._trace.refusal_in(self.shadows.read(tensor).position) or refusal
            is_apart = earlier.where != refusal.where and not earlier.leak
            self._trace.refusal = self._trace.refusal or (earlier if is_apart else refusal)


def _is_whole(name: str) -> bool:
    """Whether a rewrite here beats PyTorch's own way of taking the op apart."""
    return name in REWRITES and name not in ("var", "std", "var_mean", "std_mean", "norm")


class _Reads(TorchFunctionMode):
    """These two read a tensor's memory without an op."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            self._recorder.note_read(arguments[0])
        return function(*arguments, **(options or {}))
