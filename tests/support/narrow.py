"""Four-bit matrices made by plain rounding, with no calibration."""

import numpy as np

from dunnock import plan
from dunnock.plan.weights import GROUP, Int4Rows, rotate, unrotate


def four_bits(weights, kept_columns=()):
    """The matrix, and the float64 values that it then holds."""
    weights, kept_columns = np.asarray(weights, np.float32), list(kept_columns)
    rest, kept = weights.copy(), np.ascontiguousarray(weights[:, kept_columns])
    rest[:, kept_columns] = 0
    groups = rotate(rest).reshape(len(rest), -1, GROUP)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(2)[..., None], 2)[..., 0]
    scales = np.maximum(np.abs(peaks).max(1) / (8 * 127), 1e-30).astype(np.float32)
    multipliers = np.rint(peaks / -8 / scales[:, None]).astype(np.int8)
    steps = (multipliers * scales[:, None])[..., None]
    codes = np.rint(groups / np.where(steps, steps, 1)).clip(-8, 7)
    raised = (codes + 8).astype(np.uint8).reshape(len(rest), -1)
    whole = Int4Rows(raised[:, ::2] | raised[:, 1::2] << 4, multipliers, scales, kept)

    def read(start, stop):
        return Int4Rows(*(each[start:stop] for each in whole))

    held = unrotate((codes * steps).reshape(len(rest), -1).astype(float), rest.shape[1]).copy()
    held[:, kept_columns] = kept
    return plan.Int4(weights.shape, read, tuple(kept_columns)), held
