"""A user's PyTorch module, run as it is. Importing this imports PyTorch.

`backend.py` is the protocol, over the calls of `calls.py`, on the device that `moving.py` takes the
module to. `comparing.py` measures differences in logits, for verification and `dunnock check` too.
"""

from dunnock.backends.module.backend import ModuleBackend
from dunnock.backends.module.calls import Caller

__all__ = ["Caller", "ModuleBackend"]
