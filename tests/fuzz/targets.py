"""For each parser: how a copy of a seed is spoiled, and what a user would then do with it."""

import contextlib
import functools
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import dunnock
from dunnock.store import save
from dunnock.text import read_tokenizer
from fuzz import packs
from fuzz.grammars import random_grammar
from fuzz.mutating import changed_file
from fuzz.plans import random_model
from support import constraining

_PACK = "model.dunnock"


class Target(NamedTuple):
    spoil: Callable  # given the folder and a random generator
    use: Callable  # given the folder


def named_tokenizer(folder):
    names = ("tokenizer.*", "vocab.*", "meta.pkl")
    return next(path for name in names for path in folder.glob(name))


def _spoil_a_file(folder, random):
    path = random.choice(sorted(folder.iterdir()))
    path.write_bytes(changed_file(path, random))


def _spoil_a_pack(edit, folder, random):
    packs.rewrite(min(folder.iterdir()), functools.partial(edit, random=random))


def _write_a_plan(folder, random):
    save(folder / _PACK, packs.with_facts(random_model(random)))


def _write_a_grammar(folder, random):
    (folder / "grammar.gbnf").write_text(random_grammar(random), "utf-8", "surrogatepass")


def _generate(model, prompt=(1, 2, 3), **options):
    model.generate(prompt, max_tokens=5, seed=0, **options)


def _run_checkpoint(folder):
    _generate(dunnock.load(folder, "bytes", threads=1))


def _run_pack(folder):
    model = dunnock.load(folder / _PACK, threads=1)
    _generate(model)
    model.batch([[1], [2, 0, 1] * 12], max_tokens=2, seed=0)  # past a page, or the context


def _run_head(folder):
    draft = next(map(str, folder.glob("*.draft")), "head")
    _generate(dunnock.load(folder / _PACK, threads=1), draft=draft, draft_tokens=3)


def _talk(model):
    """One refusal must not hide what the rest would do."""
    tokenizer = model.tokenizer
    for action in (
        lambda: _generate(model, "the bird"),
        lambda: _generate(model, regex="[a-z]+"),
        lambda: model.chat([{"role": "user", "content": "the"}], max_tokens=2, seed=0),
        lambda: tokenizer.decode(tokenizer.encode(" the  café, 鳥\n")),
        lambda: tokenizer.decode(range(min(tokenizer.size, 300))),
        lambda: tokenizer.token_id("the"),
    ):
        with contextlib.suppress(dunnock.DunnockError):
            action()


def _run_tokenizer(folder):
    tokenizer = read_tokenizer(named_tokenizer(folder))
    _talk(dunnock.load(folder.parent / "seeds/llama2c/version-0", tokenizer, threads=1))
    tokenizer.recipe()


def _follow_grammar(folder):
    text = (folder / "grammar.gbnf").read_text("utf-8", "surrogatepass")
    constraining.walk(constraining.constraint(grammar=text), Random(0), stop=256, most=12)


_CHECKPOINT = Target(_spoil_a_file, _run_checkpoint)
_spoil_anything = functools.partial(_spoil_a_pack, packs.change_anything)
TARGETS = {
    "pytorch": _CHECKPOINT,
    "llama2c": _CHECKPOINT,
    "base3": _CHECKPOINT,
    "huggingface": _CHECKPOINT,
    "tokenizers": Target(_spoil_a_file, _run_tokenizer),
    "packed-tokenizers": Target(
        functools.partial(_spoil_a_pack, packs.change_tokenizer),
        lambda folder: _talk(dunnock.load(folder / _PACK, threads=1)),
    ),
    "packs": Target(_spoil_anything, _run_pack),
    "plans": Target(_write_a_plan, _run_pack),
    "heads": Target(_spoil_anything, _run_head),
    "grammars": Target(_write_a_grammar, _follow_grammar),
}
