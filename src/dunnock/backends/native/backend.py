"""The protocol, over the extension's runner."""

import weakref
from typing import NamedTuple

from dunnock import _native
from dunnock.backends.native.cores import default_threads, usable_cpus
from dunnock.backends.native.lowering import lower
from dunnock.backends.native.packing import pack_all
from dunnock.backends.protocol import Outputs, Span
from dunnock.isa import chosen_isa
from dunnock.plan import Layout, Matrix, Plan, ops


class Program(NamedTuple):
    native: _native.Program
    outputs: tuple[str, ...]


class NativeBackend:
    name = "native"

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or default_threads()
        self._isa = chosen_isa()
        self.description = f"{self._isa.name}, {self.threads} thread{'s' * (self.threads > 1)}"
        cpus = usable_cpus()
        # Spinning on more threads than there are CPUs would take time from those that work.
        self._runner = _native.Runner(self._isa, self.threads, self.threads <= cpus)
        self._loading_threads = min(self.threads, cpus)
        self._packed: weakref.WeakKeyDictionary[Matrix, _native.Matrix]
        self._packed = weakref.WeakKeyDictionary()

    def compile(self, plan: Plan) -> Program:
        # Linears first and in order of use, so that a step reads memory from end to end.
        kinds = ops.Linear, ops.Lookup
        matrices = [v.op.matrix for kind in kinds for v in plan.values if isinstance(v.op, kind)]
        unpacked = [matrix for matrix in dict.fromkeys(matrices) if matrix not in self._packed]
        self._packed.update(pack_all(unpacked, self._runner, self._loading_threads))
        return Program(lower(plan, self._isa, self._packed), tuple(plan.outputs))

    def new_cache(self, layout: Layout, pages: int) -> _native.Cache:
        return _native.Cache(_native.Layout(*layout), pages)

    def run(self, program: Program, cache: _native.Cache, step: list[Span]) -> Outputs:
        native, names = program
        return dict(zip(names, self._runner.run(native, cache, step)))  # noqa: B905

    def copy_page(self, cache: _native.Cache, source: int, target: int) -> None:
        self._runner.copy_page(cache, source, target)
