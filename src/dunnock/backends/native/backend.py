"""The protocol, over the extension's runner."""

from dunnock import _native
from dunnock.backends.native.cores import default_threads, usable_cpus
from dunnock.backends.native.lowering import lower
from dunnock.backends.native.packing import Packed
from dunnock.isa import chosen_isa
from dunnock.notices import notice
from dunnock.plan import Layout, Plan
from dunnock.plan.passes import with_matrices
from dunnock.plan.weights import format_name, hollow


class NativeBackend:
    name = "native"

    def __init__(self, threads: int | None = None) -> None:
        self.threads = min(threads, usable_cpus()) if threads else default_threads()
        if threads and threads > self.threads:
            notice(
                f"{threads} threads were asked for, but this process can run only {self.threads} "
                "at once. It uses that many, as more would only take turns."
            )
        self._isa = chosen_isa()
        self.description = f"{self._isa.name}, {self.threads} thread{'s' * (self.threads > 1)}"
        self.runner = _native.Runner(self._isa, self.threads)
        self.run, self.run_noised = self.runner.run, self.runner.run_noised
        self.run_given = self.runner.run_given
        self.copy_page, self.copy_slot = self.runner.copy_page, self.runner.copy_slot
        self._packed = Packed(self.runner, self._isa, self.threads)

    def compile(self, plan: Plan) -> _native.Program:
        self._packed.add(plan)
        return lower(plan, self._isa, self._packed)

    def detached(self, plan: Plan) -> Plan:
        hollows = {matrix: hollow(matrix) for matrix in plan.matrices}
        for matrix, twin in hollows.items():
            self._packed.share(matrix, twin)
        return with_matrices(plan, hollows)

    def can_run_for(self, other: object) -> bool:
        """Whether `run` takes that back end's programs and caches too."""
        return isinstance(other, NativeBackend) and other._isa.name == self._isa.name

    def formats(self) -> list[_native.Format]:
        """Those of the matrices that it holds, and always one of floats and one of integers."""
        names = {"float32", "int8", *map(format_name, self._packed.panels)}
        return [each for each in _native.Format if each.name in names]

    def new_cache(self, layout: Layout, pages: int, slots: int = 0) -> _native.Cache:
        return _native.Cache(_native.Layout(*layout), pages, slots)
