"""The flags that say which model to load, and how."""

import argparse
import json
import os
import time
from pathlib import Path

from dunnock.errors import DunnockError, shown
from dunnock.files import read_json
from dunnock.model import LONGEST_CONTEXT, Model, load
from dunnock.notices import logger
from dunnock.tools.locate import Source, checked_source, locate


def add_model_flags(
    parser: argparse.ArgumentParser, *, running: bool = True, steps: str = "the newest"
) -> None:
    """Without `running`, only the flags that say what the model is. `steps` are those it takes."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="A checkpoint, a folder above it, a pack or a hub name. Default: $CHECKPOINT_DIR, "
        "or else the working folder.",
    )
    group = parser.add_argument_group("model")
    group.add_argument("--ckpt", "--hf-path", metavar="MODEL", help="In place of MODEL.")
    group.add_argument("--source", metavar="S", help="nanochat's stage: base, mid, sft or rl.")
    group.add_argument("--model-tag", metavar="T", help="nanochat's model, such as d20.")
    group.add_argument("--step", metavar="N", type=int, help=f"Default: {steps}.")
    group.add_argument(
        "--tokenizer",
        metavar="T",
        help='A file, a folder, a hub name, "bytes", or "cache" for nanochat\'s own.',
    )
    group.add_argument(
        "--code",
        metavar="C",
        help="What defines the model: model.py, model.py:Name or package.module:Name. It is run.",
    )
    group.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="Let a Hugging Face model run the code that comes with it.",
    )
    group.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="A setting that the files lack or get wrong, such as context=256. Repeatable.",
    )
    group.add_argument("--settings", metavar="FILE", help="A JSON file of such settings.")
    if not running:
        return
    group.add_argument(
        "--compile", action="store_true", help="Not needed; accepted for old habits."
    )
    group.add_argument(
        "--bits", metavar="N", type=int, help="8 or 4 narrows the weights; 0 runs them as stored."
    )
    group.add_argument(
        "--device",
        metavar="D",
        default="cpu",
        help="cuda, cuda:N, mps, or auto for a GPU if PyTorch finds one. Default: cpu.",
    )
    group.add_argument(
        "--dtype", metavar="D", help="bfloat16 or float16, on a GPU. Default: float32."
    )
    group.add_argument("--cache-mb", metavar="MB", type=float, help="The limit of the cache.")
    group.add_argument(
        "--backend",
        metavar="B",
        default="auto",
        help="native, torch, numpy or module. Default: native on the CPU and torch on a GPU, or "
        "else the module as it is.",
    )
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


def chosen_source(arguments: argparse.Namespace) -> str | Path:
    """Worked out afresh at each call, so that a reload finds a newer checkpoint."""
    if arguments.model is not None and arguments.ckpt is not None:
        raise DunnockError(
            f"There are two models, {arguments.model} and {arguments.ckpt}. Name one."
        )
    named = arguments.model if arguments.ckpt is None else arguments.ckpt
    return locate(named, arguments.source, arguments.model_tag, arguments.step)


def chosen_settings(arguments: argparse.Namespace) -> dict[str, object]:
    file = arguments.settings
    settings = read_json(Path(os.path.expanduser(file)), by_hand=True) if file else {}
    return settings | dict(map(parse_setting, arguments.set))


def described_model(arguments: argparse.Namespace) -> Source:
    """For a tool that opens the model in its own way."""
    return checked_source(
        chosen_source(arguments),
        arguments.tokenizer,
        arguments.code,
        chosen_settings(arguments),
        arguments.trust_remote_code,
    )


def load_model(arguments: argparse.Namespace) -> Model:
    started = time.perf_counter()
    model = load(
        chosen_source(arguments),
        arguments.tokenizer,
        code=arguments.code,
        settings=chosen_settings(arguments),
        bits=arguments.bits,
        device=arguments.device,
        dtype=arguments.dtype,
        cache_mb=arguments.cache_mb,
        backend=arguments.backend,
        threads=arguments.threads,
        trust_remote_code=arguments.trust_remote_code,
    )
    info = model.info
    context = "any length" if info.context == LONGEST_CONTEXT else f"context {info.context}"
    facts = [info.family, f"{info.parameters:,} parameters", context]
    facts += [f"step {info.step}"] if info.step is not None else []
    facts += [f"loss {info.loss:.4f}"] if info.loss is not None else []
    logger.info("Loaded %s in %.2f s", info.file, time.perf_counter() - started)
    logger.info("Model: %s; %s", ", ".join(facts), model._how)
    logger.info("Tokenizer: %s", model.tokenizer.source)
    return model
