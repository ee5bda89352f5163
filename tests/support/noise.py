"""Running plans with noise."""

import numpy as np

from dunnock.plan import PAGE_POSITIONS


def run_noised(backend, whole, ids, noise):
    """The plan's one output for these ids, as one sequence."""
    ((name, value),) = whole.outputs.items()
    pages = list(range(-(-len(ids) // PAGE_POSITIONS)))
    cache = backend.new_cache(whole.layout, len(pages), 1)
    span = (list(ids), 0, pages, len(ids), 0, 0)
    outputs = backend.run_noised(backend.compile(whole), cache, [span], [noise])
    return np.asarray(outputs[name]).reshape(len(ids), *value.shape)
