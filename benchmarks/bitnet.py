"""A deep, narrow BitNet with random weights, beside a Llama of the same shape in llama.cpp."""

import tempfile
from functools import partial
from pathlib import Path

from contest import Contest, Rival, Row
from entrants import Entrants, with_cache_touched

import dunnock
from dunnock.tools.bench import Workloads
from support import originals

_TOKENS = 256
_LAYERS, _WIDTH, _HIDDEN, _HEADS, _VOCABULARY, _CONTEXT = 40, 64, 192, 2, 1024, 1024


def bitnet(entrants: Entrants) -> Row:
    if "llama.cpp" not in entrants.peers:
        return
    sizes = (_LAYERS, _WIDTH, _HIDDEN, _VOCABULARY, _CONTEXT)
    original = originals.Original(originals.bitnet, variant="A", exported=True, sizes=sizes)
    with tempfile.TemporaryDirectory() as name:
        table = originals.save_meta(Path(name, "table.pkl"), list(map(chr, range(_VOCABULARY))))
        path = originals.save_base3(original, Path(name, "bitnet.bin"))
        model = dunnock.load(path, table, threads=entrants.threads, settings={"n_head": _HEADS})
    same_shape = entrants.llama_cpp().random_model(_LAYERS, _WIDTH, _HIDDEN, _HEADS, _VOCABULARY)
    settings = {}
    for threads in {1, entrants.threads}:
        peer = entrants.llama_cpp(threads)
        for name, measure in peer.settings(peer.decode, same_shape, tokens=_TOKENS).items():
            settings[f"{name}, {threads} thread{'s' * (threads > 1)}"] = measure
    ours = partial(Workloads(with_cache_touched(model)).decode, _TOKENS)
    yield Contest(f"BitNet, {_LAYERS} x {_WIDTH}", ours, [Rival("llama.cpp Q4_0", settings, 3)])
