"""Keeping float32 arithmetic at float32, whatever the program around us has told PyTorch.

Training scripts commonly turn on TF32, which keeps 10 bits of each factor, and cuDNN does so
unasked. These switches belong to the whole process, so they are put back when the last user leaves.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock = threading.Lock()
_users: dict[str, int] = {}
_undo: dict[str, contextlib.ExitStack] = {}


@contextlib.contextmanager
def full_precision(device_type: str) -> Iterator[None]:
    with _lock:
        if not _users.get(device_type):
            _undo[device_type] = _switched(device_type)
        _users[device_type] = _users.get(device_type, 0) + 1
    try:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                yield
        else:
            yield
    finally:
        with _lock:
            _users[device_type] -= 1
            if not _users[device_type]:
                _undo.pop(device_type).close()


def _switched(device_type: str) -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    backends: Any = torch.backends
    switches = []
    if device_type == "cpu":
        switches = [backends.mkldnn.matmul]
    elif device_type == "cuda":
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        if backends.cuda.matmul.allow_fp16_accumulation:
            backends.cuda.matmul.allow_fp16_accumulation = False
            undo.callback(setattr, backends.cuda.matmul, "allow_fp16_accumulation", True)
        # cuDNN's attention compiles a kernel for each new shape, and every prompt has its own.
        undo.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
        backends.cuda.enable_cudnn_sdp(False)
    for switch in switches:
        if (before := switch.fp32_precision) not in ("none", "ieee"):
            switch.fp32_precision = "ieee"
            undo.callback(setattr, switch, "fp32_precision", before)
    return undo
