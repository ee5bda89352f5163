"""Linears and experts. Their factors may be 16 bits wide; their results are float32."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dunnock.backends.torch.devices import Device
from dunnock.backends.torch.frames import Frame, Kernel
from dunnock.backends.torch.rowwise import ranking
from dunnock.plan import Matrix, Ternary, ops

_MOST_PRODUCTS = 1 << 24  # that are held at once, of experts that were not all chosen
_COPY_COST = 3  # a chosen matrix is read, written and read again

_Prepare = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""`[rows, columns]` to the factor to multiply, and what each row of the product lacks."""


def _preparation(matrix: Matrix, dtype: torch.dtype, is_bounded: bool) -> _Prepare:
    def peaks(x: Tensor, least: float) -> Tensor:
        return x.abs().amax(-1, keepdim=True).clamp_(min=least)

    def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
        # Over 128, the codes are still exact in 16 bits, and no sum of them overflows float16.
        largest = peaks(x, 1e-5)
        return (x / largest).mul_(127).round_().div_(128).to(dtype), largest * (128 / 127)

    def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
        # A squared ReLU readily passes the largest float16.
        largest = peaks(x, 1)
        return (x / largest).to(dtype), largest

    if isinstance(matrix, Ternary):
        return rounded
    return scaled if dtype == torch.float16 and not is_bounded else lambda x: (x.to(dtype), None)


def _product(device: Device, a: Tensor, b: Tensor) -> Tensor:
    multiply = torch.mm if a.dim() == 2 else torch.bmm
    if device.widens_products and a.dtype != torch.float32:
        return multiply(a, b, out_dtype=torch.float32)
    return multiply(a, b).float()


def linear(
    matrix: Matrix, weights: Tensor, offsets: ops.Vector | None, device: Device, *, is_bounded: bool
) -> Kernel:
    """`is_bounded` says that the input is known to fit float16."""
    prepare, transposed = _preparation(matrix, weights.dtype, is_bounded), weights.t()
    scale = matrix.scale if isinstance(matrix, Ternary) else None
    bias = None if offsets is None else device.tensor(offsets)
    if bias is not None and scale is None and weights.dtype == torch.float32:
        return lambda _, x: torch.addmm(bias, x.float(), transposed)

    def run(_: Frame, x: Tensor) -> Tensor:
        factor, lacking = prepare(x)
        result = _product(device, factor, transposed)
        if lacking is not None:
            result *= lacking if scale is None else lacking * scale
        return result if bias is None else result.add_(bias)

    return run


def rescoring(rough: Kernel, exact: Kernel, device: Device) -> Kernel:
    """A head of two passes. The second takes every token, which costs less than gathering a few."""
    bits = device.tensor(np.left_shift(1, np.arange(32)).astype(np.int32))

    def run(frame: Frame, x: Tensor) -> Tensor:
        first = rough(frame, x)
        order = ranking(frame, first)
        chosen = torch.zeros_like(first, dtype=torch.bool)  # by rank
        if frame.masks is not None:
            allowed = ((frame.masks[..., None] & bits) != 0).flatten(1).gather(1, order)
            chosen = allowed & (allowed.cumsum(1) <= ops.RESCORED)
        chosen[:, : ops.RESCORED].fill_(True)
        return torch.where(chosen.scatter(1, order, chosen), exact(frame, x), first)

    return run


def experts(op: ops.Experts, weights: Tensor, device: Device) -> Kernel:
    """Which experts were chosen is known only on the device, so no shape may depend on it.

    A few rows copy their chosen matrices. More rows would read them all anyway, so they multiply
    by all at once, and keep the products that they chose.
    """
    count, outputs, columns = weights.shape
    prepare = _preparation(op.matrices[0], weights.dtype, is_bounded=False)
    scales = _ternary_scales(op.matrices, device)
    biases = None if op.biases is None else device.tensor(op.biases)
    everything = weights.flatten(0, 1).t()

    def by_copying(x: Tensor, choices: Tensor) -> Tensor:
        inputs = x[:, None].expand(-1, choices.shape[1], -1).reshape(-1, 1, columns)
        chosen = weights.index_select(0, choices.flatten())
        return _product(device, inputs, chosen.transpose(1, 2))

    def by_all(x: Tensor, choices: Tensor) -> Tensor:
        products = _product(device, x, everything).view(-1, count, outputs)
        return products.gather(1, choices[..., None].expand(-1, -1, outputs))

    def run(_: Frame, x: Tensor, choices: Tensor) -> Tensor:
        factor, lacking = prepare(x.reshape(-1, columns))
        own = choices.reshape(len(factor), -1)  # the choices of each input
        if _COPY_COST * own.numel() <= count:
            result = by_copying(factor, own)
        else:
            size = max(_MOST_PRODUCTS // (count * outputs), 1)
            parts = [
                by_all(*part) for part in zip(factor.split(size), own.split(size), strict=True)
            ]
            result = parts[0] if len(parts) == 1 else torch.cat(parts)
        result = result.view(*own.shape, outputs)
        if lacking is not None:
            result *= lacking[..., None]
        if scales is not None:
            result *= scales.index_select(0, own.flatten()).view(*own.shape, 1)
        if biases is not None:
            result += biases.index_select(0, own.flatten()).view(result.shape)
        return result.view(*choices.shape, outputs)

    return run


def _ternary_scales(matrices: Sequence[Matrix], device: Device) -> Tensor | None:
    scales = [matrix.scale for matrix in matrices if isinstance(matrix, Ternary)]
    if scales and len(scales) < len(matrices):
        raise ValueError("experts must all be ternary, or none")
    return device.tensor(np.array(scales, np.float32)) if scales else None
