"""Which of the extension's instruction sets to use."""

import os

from dunnock import _native
from dunnock.errors import DunnockError, shown


def chosen_isa() -> _native.Isa:
    """The best that this CPU has, unless `DUNNOCK_ISA` names another."""
    usable = _native.instruction_sets()
    name = os.environ.get("DUNNOCK_ISA") or usable[0]
    if name not in usable:
        raise DunnockError(
            f"DUNNOCK_ISA is {shown(name)}, which this CPU cannot run. "
            f"Unset it, or set it to one of {', '.join(usable)}."
        )
    return _native.Isa(name)
