"""The measures of `dunnock eval`: what each reads from the flags, and how it is printed."""

import argparse
import dataclasses
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dunnock.cli.option_flags import given_options, in_force
from dunnock.cli.row_flags import check_row_flags
from dunnock.cli.showing import checked_choices, options_for, with_k_settled
from dunnock.cli.terminal import Output, report
from dunnock.errors import DunnockError, shown
from dunnock.model import LONGEST_CONTEXT, Model
from dunnock.notices import logger
from dunnock.options import Integer, checked
from dunnock.tools.batch.asking import Asking
from dunnock.tools.evaluation.chance import without_chance
from dunnock.tools.evaluation.corpus import open_corpus
from dunnock.tools.evaluation.pairs import BadRow, Miss, exact_match, open_pairs
from dunnock.tools.evaluation.texts import Manner, compare_widths, perplexity

Figures = dict[str, Any]
Load = Callable[[int], Model]  # the same checkpoint at another width


class Column(NamedTuple):
    key: str
    label: str
    form: str


def as_json(record: Mapping[str, object]) -> str:
    """One line, with null for an infinity."""
    plain = {k: None if isinstance(v, float) and math.isinf(v) else v for k, v in record.items()}
    return json.dumps(plain, ensure_ascii=False) + "\n"


class Measure(ABC):
    """Making one checks its flags and its file, before any model is loaded."""

    columns: tuple[Column, ...]  # the first is the one that is plotted
    path: Path

    @abstractmethod
    def take(self, model: Model, load: Load) -> Figures: ...


class OnText(Measure):
    columns: tuple[Column, ...] = (
        Column("bits_per_byte", "Bits per byte", ".4f"),
        Column("perplexity", "Perplexity", ",.3f"),
        Column("loss", "Loss in nats", ".4f"),
        Column("tokens", "Tokens", ","),
    )

    def __init__(self, arguments: argparse.Namespace, path: Path) -> None:
        for name in ("window", "stride"):
            if (value := getattr(arguments, name)) is not None:
                checked(f"--{name}", Integer(1, LONGEST_CONTEXT), value)
        self._manner = Manner(arguments.window, arguments.stride, arguments.specials)
        self.path, self._corpus = path, open_corpus(path)

    def take(self, model: Model, load: Load) -> Figures:
        self._say_sizes(model)
        return dataclasses.asdict(perplexity(model, self._corpus, self._manner))

    def _say_sizes(self, model: Model) -> None:
        window, stride = self._manner.sizes(model._speaker)
        logger.info("Windows: %s tokens, with a stride of %s", f"{window:,}", f"{stride:,}")


class OnWidths(OnText):
    columns = (
        Column("mean_kl", "Mean KL in nats", ".3g"),
        Column("top1_agreement", "Same best token", ".2%"),
        Column("perplexity", "Perplexity", ",.3f"),
        Column("reference_perplexity", "Reference perplexity", ",.3f"),
        Column("tokens", "Tokens", ","),
    )

    def __init__(self, arguments: argparse.Namespace, path: Path) -> None:
        self._bits = arguments.kl_from
        if self._bits == (arguments.bits or 0):
            raise DunnockError(
                f"--kl-from {self._bits} would compare the model with itself. Give it another "
                "width with --bits, as in --bits 4 --kl-from 0."
            )
        super().__init__(arguments, path)

    def take(self, model: Model, load: Load) -> Figures:
        self._say_sizes(model)
        if (reference := load(self._bits)).info.bits != self._bits or model.info.bits == self._bits:
            raise DunnockError(
                f"{model.info.file} runs at only one width. Name the checkpoint that a pack was "
                "made from, or a model that `dunnock check` can capture."
            )
        found = compare_widths(reference, model, self._corpus, self._manner)
        return {"reference_bits": self._bits} | dataclasses.asdict(found)


class OnPairs(Measure):
    columns = (
        Column("exact_match", "Exact match", ".2%"),
        Column("matched", "Matched", ","),
        Column("rows", "Rows", ","),
        Column("bad_rows", "Bad rows", ","),
    )

    def __init__(self, arguments: argparse.Namespace, path: Path) -> None:
        check_row_flags(arguments)
        self._given = checked_choices(given_options(arguments))
        template = self._given.pop("template", "{prompt}" if arguments.raw else None)
        self._arguments, self._output, self._reported = arguments, Output(), set[BadRow]()
        self.path = path
        self._pairs = open_pairs(path, arguments.prompt, template, arguments.answer_column)

    def take(self, model: Model, load: Load) -> Figures:
        arguments, defaults = self._arguments, model.info.defaults
        given = options_for(with_k_settled(self._given, defaults), defaults)
        options = without_chance(given, defaults)
        asking = Asking(model, self._pairs.prompts, options, {}, arguments.chat, arguments.system)
        asking.check()
        logger.info("Options: %s", in_force(asking.resolved))
        return dataclasses.asdict(exact_match(asking, self._pairs, self._report))

    def _report(self, row: Miss | BadRow) -> None:
        if isinstance(row, BadRow) and row not in self._reported:  # by an earlier checkpoint
            self._reported.add(row)
            report(row.error)
        if not self._arguments.misses:
            return
        if self._arguments.json:
            self._output.write(as_json(dataclasses.asdict(row)))
        elif isinstance(row, Miss):
            place = self._pairs.table.place(row.row)
            cut = "" if row.finish_reason == "stop" else f" (cut off: {row.finish_reason})"
            expected = " or ".join(shown(each, 500) for each in row.expected)
            self._output.write(
                f"{place}: {shown(row.prompt, 500)}\n  expected {expected}\n"
                f"  got      {shown(row.got, 500)}{cut}\n"
            )
