"""Train a draft head, with which the model writes the same text sooner."""

import argparse
import importlib.util
import os
import shlex
from pathlib import Path

from dunnock.cli.model_flags import add_model_flags, chosen_settings, chosen_source
from dunnock.cli.terminal import Output
from dunnock.errors import DunnockError
from dunnock.files import read_text
from dunnock.options import Number, checked

_MOST_MINUTES = 7 * 24 * 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("training")
    group.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        default="head.draft",
        help="The head to write. Default: head.draft.",
    )
    group.add_argument(
        "--minutes",
        metavar="M",
        type=float,
        default=10,
        help="The time for the whole run, counting any that it resumes. Default: 10.",
    )
    group.add_argument(
        "--text", metavar="FILE", help="Text to learn from. Default: what the model writes."
    )


def execute(arguments: argparse.Namespace) -> int:
    minutes = checked("--minutes", Number(0, _MOST_MINUTES, above_least=True), arguments.minutes)
    text = None
    if arguments.text is not None:
        text = read_text(Path(os.path.expanduser(arguments.text))).replace("\r\n", "\n")
    if importlib.util.find_spec("torch") is None:
        raise DunnockError("Training needs PyTorch. Run `pip install 'dunnock[torch]'`.")
    from dunnock.tools.draft_training.run import checked_runtime, checked_source, train_draft

    source = checked_source(
        chosen_source(arguments),
        arguments.tokenizer,
        arguments.code,
        chosen_settings(arguments),
        arguments.trust_remote_code,
    )
    names = ("backend", "threads", "bits", "cache_mb", "device", "dtype")
    runtime = checked_runtime(*(getattr(arguments, name) for name in names))
    path = Path(os.path.expanduser(arguments.output))
    trained = train_draft(source, runtime, path, minutes, text)

    lines = [f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)"]
    lines.append(f"{'':<8}{'held-out acceptance':>21}{'speed-up':>10}{'accepted of drafted':>22}")
    for manner, acceptance in trained.acceptance._asdict().items():
        gain = getattr(trained, manner)
        counts = f"{gain.accepted:,} of {gain.drafted:,}"
        lines.append(f"{manner:<8}{acceptance:>21.1%}{gain.speed_up:>9.2f}x{counts:>22}")
    if max(trained.greedy.speed_up, trained.sampled.speed_up) > 1:
        lines.append(f"Use it with --draft {shlex.quote(str(path))}")
    else:
        lines.append("Here it gains nothing: the model's own steps are too quick for a draft.")
    Output().write("\n".join(lines) + "\n")
    return 0
