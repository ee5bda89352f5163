"""Train a draft head, with which the model writes the same text sooner."""

import argparse
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.cli.model_flags import add_model_flags, described_model
from dunnock.cli.terminal import Output
from dunnock.extras import require_extra
from dunnock.files import read_text
from dunnock.options import DRAFTERS, Number, checked

if TYPE_CHECKING:
    from dunnock.tools.draft_training.run import Trained

_MOST_MINUTES = 7 * 24 * 60
_CLEAR_GAIN, _USEFUL_ACCEPTANCE = 1.05, 0.4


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
    text = None if arguments.text is None else _text_of(arguments.text)
    require_extra("Training", "torch", "torch")
    from dunnock.tools.draft_training.run import checked_runtime, train_draft

    source = described_model(arguments)
    names = ("backend", "threads", "bits", "cache_mb", "device", "dtype")
    runtime = checked_runtime(*(getattr(arguments, name) for name in names))
    path = Path(os.path.expanduser(arguments.output))
    Output().write(_summary(train_draft(source, runtime, path, minutes, text), path))
    return 0


def _text_of(name: str) -> str:
    return read_text(Path(os.path.expanduser(name))).replace("\r\n", "\n")


def _summary(trained: "Trained", path: Path) -> str:
    gains = {"greedy": trained.greedy, "sampled": trained.sampled}
    lines = [f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)"]
    lines.append(f"{'':<8}{'held-out acceptance':>21}{'speed-up':>10}{'accepted of drafted':>22}")
    for (manner, gain), acceptance in zip(gains.items(), trained.acceptance, strict=True):
        speed_up = "-" if gain.speed_up is None else f"{gain.speed_up:.2f}x"
        counts = f"{gain.accepted:,} of {gain.drafted:,}"
        lines.append(f"{manner:<8}{acceptance:>21.1%}{speed_up:>10}{counts:>22}")
    if any(gain.accepted and (gain.speed_up or 0) > _CLEAR_GAIN for gain in gains.values()):
        name = f"./{path}" if str(path) in DRAFTERS else str(path)
        lines.append(f"Use it with --draft {shlex.quote(name)}")
    elif max(trained.acceptance) < _USEFUL_ACCEPTANCE:
        lines.append("It gains nothing yet, as it is too often wrong. Give it more --minutes.")
    else:
        lines.append("Here it gains nothing: the model's own steps are too quick for a draft.")
    return "\n".join(lines) + "\n"
