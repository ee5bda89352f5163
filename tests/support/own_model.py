"""A user's project on disk: `model.py`, a file that it imports, and a checkpoint of bytes."""

import torch

LAYERS = """
import torch

def activate(x):
    return torch.relu(x)
"""
MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

from layers import activate

class Net(nn.Module):
    def __init__(self, width, heads, block_size):
        super().__init__()
        self.heads = heads
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Embedding(block_size, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, 256)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(activate(x + mixed.transpose(1, 2).flatten(2)))
"""
CONFIG = {"width": 64, "heads": 2, "block_size": 72}

LEAKS = {", is_causal=True": ""}
UNSUPPORTED = {"activate(x + ": "activate(torch.special.bessel_j0(x) + "}
NO_POSITIONS = {
    " + self.places(torch.arange(ids.shape[1]))": "",
    "        self.places = nn.Embedding(block_size, width)\n": "",
    ", block_size": "",
}


def source_with(changes):
    source = MODEL
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    return source


def new_module(source=MODEL, layers=LAYERS, seed=0, **settings):
    """Built here from the same text, with nothing of Dunnock's."""
    names = {"__name__": "reference"}
    exec(layers + source.replace("from layers import activate", ""), names)
    config = {name: value for name, value in (CONFIG | settings).items() if name in source}
    torch.manual_seed(seed)
    return names["Net"](**config).eval(), config


def save_project(folder, changes=None, seed=0, extra="", **settings):
    """Returns the module. Its checkpoint is `net.pt`."""
    source = source_with(changes or {})
    folder.mkdir(exist_ok=True)
    (folder / "layers.py").write_text(LAYERS)
    (folder / "model.py").write_text(source + extra)
    module, config = new_module(source, seed=seed, **settings)
    torch.save({"model": module.state_dict(), "config": config, "step": 7}, folder / "net.pt")
    return module


def last_rows(module, ids):
    """Row i is the last position of a run on the first i + 1 ids."""
    with torch.no_grad():
        rows = [module(torch.tensor([ids[: n + 1]]))[0, -1] for n in range(len(ids))]
    return torch.stack(rows).numpy()


def greedy(module, ids, count, context):
    ids = list(ids)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(module(torch.tensor([ids[-context:]]))[0, -1].argmax()))
    return ids[-count:]
