"""What narrow weights cost in accuracy, for Dunnock and llama.cpp on the same ids."""

import collections

import transformers_peer
from commands import say
from contest import Row
from entrants import EIGHT, FOUR, Entrants
from results import Figure

from dunnock.loading.divergence import Comparison

_WINDOW, _WINDOWS = 512, 2
_LIMITS = {EIGHT: None, FOUR: 0.08}


def divergence(entrants: Entrants) -> Row:
    if entrants.text is None:
        say("The divergence from float32 is left out, as it needs --text.")
        return
    model, peer = entrants.model(EIGHT), entrants.llama_cpp()
    wanted, vocabulary = _WINDOW * _WINDOWS, model._speaker.vocabulary
    with entrants.text.open(encoding="utf-8", errors="replace") as file:
        ids = model.tokenizer.encode(file.read(32 * wanted))
    if len(ids) < wanted:
        raise SystemExit(f"{entrants.text} has {len(ids)} tokens, and {wanted:,} are needed.")
    found = collections.defaultdict(Comparison)
    for start in range(0, wanted, _WINDOW):
        text, exact = model.tokenizer.decode(ids[start : start + _WINDOW]), None
        for width, limit in _LIMITS.items():
            # llama.cpp takes only text, so everyone gets the ids that it makes of it.
            window, theirs = peer.logits(entrants.gguf(width), text)
            if exact is None:
                arguments = (entrants.folder, entrants.threads, window)
                exact = entrants.apart("transformers", transformers_peer.logits, *arguments)
            ours = entrants.model(width).logits(window)
            entries = {(width.name, limit): ours, (f"llama.cpp {width.gguf}", None): theirs}
            for key, logits in entries.items():
                found[key].add(exact[:, :vocabulary], logits[:, :vocabulary])
    for (name, limit), comparison in found.items():
        work = f"Mean KL from float32 on {entrants.text.name}, {name}"
        yield Figure(work, comparison.result().mean_kl, "nats", limit)
