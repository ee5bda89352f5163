"""Small language models around one layer under test, and their captured plans run in NumPy."""

from collections import Counter

import numpy as np
import torch
from torch import nn

from dunnock.backends.numpy import NumpyBackend
from dunnock.capture import capture
from dunnock.plan import PAGE_POSITIONS, Plan
from dunnock.plan.passes import optimise
from dunnock.usercode.model import UserModel

ROWS, WIDTH, HEADS, CONTEXT = 37, 24, 4, 40


class Around(nn.Module):
    """`layer(self, x)` maps [1, T, WIDTH] to the same, with weights that it makes on first use."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.embed, self.head = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS)
        self.parts, self.arrays = nn.ModuleDict(), nn.ParameterDict()

    def part(self, name, make):
        if name not in self.parts:
            self.parts[name] = make().eval()
        return self.parts[name]

    def linear(self, name, x, outputs=WIDTH, bias=True):
        return self.part(name, lambda: nn.Linear(x.shape[-1], outputs, bias))(x)

    def weight(self, name, *shape):
        if name not in self.arrays:
            self.arrays[name] = nn.Parameter(torch.randn(shape) / 2)
        return self.arrays[name]

    def heads(self, name, x, count=HEADS):
        """[1, count, T, size]"""
        size = WIDTH // HEADS
        return self.linear(name, x, count * size).unflatten(-1, (count, size)).transpose(1, 2)

    def qkv(self, x):
        return [self.heads(name, x) for name in "qkv"]

    def forward(self, ids):
        self.ids = ids
        x = self.embed(ids)
        return self.head(x + self.layer(self, x))


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


def past(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def user_model(layer, **fields):
    torch.manual_seed(0)
    module = Around(layer).eval()
    with torch.no_grad():
        for _ in range(3):  # so that every expert has been made
            module(torch.randint(ROWS, (1, CONTEXT)))
    return UserModel(module, "test", lambda ids: module(ids)[0], True, ROWS, CONTEXT, **fields)


def run_plan(plan, ids):
    backend, pages = NumpyBackend(), list(range(-(-len(ids) // PAGE_POSITIONS)))
    cache = backend.new_cache(plan.layout, len(pages), 1)
    return backend.run(backend.compile(plan), cache, [(ids, 0, pages, len(ids), 0, 0)])["logits"]


class Checked:
    """A capture that has matched its module on fresh tokens, past its context if it has none."""

    def __init__(self, layer, tolerance=2e-5):
        model = user_model(layer)
        self.captured = capture(model, CONTEXT)
        self.plan = optimise(Plan({"logits": self.captured.logits}))
        self.kinds = Counter(type(value.op).__name__ for value in self.plan.nested_values)
        unlimited = self.captured.context is None and not self.captured.attends
        ids = np.random.default_rng(1).integers(1, ROWS, 2 * CONTEXT if unlimited else CONTEXT)
        ids[[5, 17]] = 0  # what some models take for padding
        with torch.no_grad():
            expected = model.logits(torch.tensor(ids)[None]).numpy()
        errors = np.abs(run_plan(self.plan, ids.tolist()) - expected)
        assert errors.max() < tolerance * np.abs(expected).max()

    def ops(self, kind):
        return [value.op for value in self.plan.nested_values if isinstance(value.op, kind)]
