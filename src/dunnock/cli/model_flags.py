"""The flags that say which model to load, and how."""

import argparse
import json
import os
import time
from pathlib import Path

from dunnock.errors import DunnockError, shown
from dunnock.files import read_json
from dunnock.model import Model, load
from dunnock.notices import logger


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--tokenizer", metavar="T", help='A file, a folder, a hub name or "bytes".')
    group.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="A setting that the files lack or get wrong, such as context=256. Repeatable.",
    )
    group.add_argument("--settings", metavar="FILE", help="A JSON file of such settings.")
    group.add_argument(
        "--bits", metavar="N", type=int, help="8 narrows the weights; 0 runs them as stored."
    )
    group.add_argument("--cache-mb", metavar="MB", type=float, help="The limit of the cache.")
    group.add_argument("--backend", metavar="B", default="auto", help="native or numpy.")
    group.add_argument("--threads", metavar="N", type=int, help="Default: one per usable core.")


def parse_setting(text: str) -> tuple[str, object]:
    """KEY=VALUE, where the value is JSON, Python's spelling of a constant, or else a word."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise DunnockError(f"--set takes KEY=VALUE, such as context=256, not {shown(text)}.")
    try:
        return name, json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(value, value)
        )
    except (ValueError, RecursionError):
        return name, value


def load_model(source: str, arguments: argparse.Namespace) -> Model:
    settings = read_json(Path(os.path.expanduser(arguments.settings))) if arguments.settings else {}
    started = time.perf_counter()
    model = load(
        source,
        arguments.tokenizer,
        settings=settings | dict(map(parse_setting, arguments.set)),
        bits=arguments.bits,
        cache_mb=arguments.cache_mb,
        backend=arguments.backend,
        threads=arguments.threads,
    )
    info = model.info
    facts = [info.family, f"{info.parameters:,} parameters", f"context {info.context}"]
    facts += [f"step {info.step}"] if info.step is not None else []
    facts += [f"loss {info.loss:.4f}"] if info.loss is not None else []
    logger.info("Loaded %s in %.2f s", info.file, time.perf_counter() - started)
    logger.info("Model: %s; %s", ", ".join(facts), model._how)
    return model
