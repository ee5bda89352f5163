"""Calling a user's module with lists of ids, and getting arrays back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dunnock.backends.native.cores import usable_cpus
from dunnock.usercode.model import UserModel

Logits = NDArray[np.float32]
State = list[torch.Tensor]

_JITTER = 3e-7  # a few units in float32's last place, as another order of summation gives


class Caller:
    def __init__(self, model: UserModel, threads: int | None) -> None:
        self.model = model
        self.threads = min(threads or torch.get_num_threads(), usable_cpus())
        self.parameters = sum(each.numel() for each in model.module.parameters())

    @contextlib.contextmanager
    def on_threads(self) -> Iterator[None]:
        """PyTorch's count belongs to the program around us, so it is put back."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def forward(self, ids: list[int]) -> Logits:
        """`[len(ids), rows]`, or the last row alone if that is all that the module gives."""
        with self.on_threads(), torch.inference_mode():
            return _as_array(self.model.logits(torch.tensor([ids])))

    def steps(
        self, ids: list[int], wanted: int, start: int = 0, state: State | None = None
    ) -> tuple[Logits, State]:
        """The logits of the last `wanted` ids, and the new state. The old one is spent."""
        stepper = self.model.stepper
        assert stepper is not None
        result = np.empty((wanted, self.model.rows), np.float32)
        with self.on_threads(), torch.inference_mode():
            state = stepper.initial() if state is None else state
            for index, token in enumerate(ids):
                logits, state = stepper.step(torch.tensor([[token]]), state, start + index)
                if (row := index - len(ids) + wanted) >= 0:
                    result[row] = _as_array(logits)[0]
            # A module may keep its state in buffers of its own, which the next sequence overwrites.
            return result, copied(state)

    @contextlib.contextmanager
    def jittered(self) -> Iterator[None]:
        """Adds rounding errors to each layer's output, to show how much they matter here."""
        generator = torch.Generator().manual_seed(0)

        def jitter(_layer: torch.nn.Module, _inputs: Any, output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or not output.is_floating_point():
                return output
            return output * (1 + _JITTER * torch.randn(output.shape, generator=generator))

        with contextlib.ExitStack() as hooks:
            for layer in self.model.module.modules():
                if not any(layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(jitter))
            yield


def copied(state: State) -> State:
    with torch.inference_mode():
        return [each.clone() for each in state]


def _as_array(logits: torch.Tensor) -> Logits:
    return logits.detach().float().cpu().contiguous().numpy()
