"""Dunnock beside its peers, in turns on one machine. Prints the tables of docs/performance.md.

With DUNNOCK_ISA=avx2 the peers are held to AVX2 as well, which takes a second build of llama.cpp.
"""

import argparse
import contextlib
import importlib
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import published
import start_up
from commands import say
from contention import contention
from contest import Contest, Row, hold
from divergence import divergence
from entrants import EIGHT, FOUR, PEERS, STORED, Entrants
from methods import methods
from overheads import overheads
from results import Results
from scaling import scaling

import dunnock

# The tests' builders write the home-trained checkpoints.
sys.path.append(str(Path(__file__).parent.parent / "tests"))

_WIDTHS = {"4": FOUR, "8": EIGHT, "stored": STORED}


def _lazily(name: str) -> Callable[[Entrants], Row]:
    """The row of that name in the file of that name, which imports PyTorch."""
    return lambda entrants: getattr(importlib.import_module(name), name)(entrants)


def _by_width(name: str, row: Callable[..., Row]) -> dict[str, Callable[[Entrants], Row]]:
    return {f"{name}-{suffix}": partial(row, width) for suffix, width in _WIDTHS.items()}


_TARGET_ROWS = {
    "load-4": start_up.four_bit_loads,  # first, so that the other rows find its calibration
    **_by_width("decode", published.decode),
    "divergence": divergence,
    "long-context": published.long_context,
    "prefill": published.prefill,
    "batch": published.batch,
    **_by_width("rows", published.few_rows),
    "bitnet": _lazily("bitnet"),
    **_by_width("first-token", start_up.first_token),
    "scaling": scaling,
    "contention": contention,
}
_ROWS = _TARGET_ROWS | {
    "imports": start_up.imports,
    "overheads": overheads,
    "methods": methods,
    "drafts": _lazily("drafts"),
    "home-trained": _lazily("home_trained"),
    "captured": _lazily("captured"),
}
_GROUPS = {"targets": list(_TARGET_ROWS), "all": list(_ROWS)}


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _existing(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def _writable(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {Path(text).parent}")
    return Path(text)


def _peers(text: str) -> list[str]:
    if not set(text.split(",")) <= set(PEERS):
        raise argparse.ArgumentTypeError(f"the peers are {','.join(PEERS)}")
    return text.split(",")


def _rows(name: str) -> list[str]:
    rows = _GROUPS.get(name) or [row for row in _ROWS if f"{row}-".startswith(f"{name}-")]
    if not rows:
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join([*_GROUPS, *_ROWS])}")
    return rows


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        type=_rows,
        default=[_GROUPS["targets"]],
        metavar="ROW",
        help=f"{', '.join(_ROWS)}; a first word, such as decode; all; or targets, the default, "
        "which is every row up to contention",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    add("--peers", type=_peers, default=PEERS, help=f"some of {','.join(PEERS)}")
    add("--threads", type=_count, default=2)
    add("--rounds", type=_count, default=5)
    add("--tokens", type=_count, default=128, help="that the published model decodes")
    add("--text", type=_existing, metavar="FILE", help="on which to measure the divergence")
    add("--head", type=_existing, metavar="FILE", help="a draft head for SmolLM2-135M, for drafts")
    add(
        "--stream-mixer",
        type=_existing,
        metavar="FILE",
        help="a model.py with GPT.from_config, forward_with_states and step, for captured",
    )
    add("--save", type=_writable, metavar="FILE", help="every round's figures, as JSON")
    add("--load", type=_existing, metavar="FILE", help="saved figures, in place of measuring")
    add("--chart", type=_writable, metavar="FILE", help="such as docs/speed.svg")
    return parser.parse_args()


def _measure(arguments: argparse.Namespace) -> Results:
    chosen = {row for group in arguments.rows for row in group}
    results, started = Results({}), time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        entrants = Entrants(
            source=arguments.model,
            threads=arguments.threads,
            rounds=arguments.rounds,
            tokens=arguments.tokens,
            peers=arguments.peers,
            text=arguments.text,
            stream_mixer=arguments.stream_mixer,
            head=arguments.head,
            cleanup=cleanup,
        )
        for row in filter(chosen.__contains__, _ROWS):
            say(f"[{time.perf_counter() - started:.0f} s] {row}")
            for item in _ROWS[row](entrants):
                for result in hold(item, entrants.rounds) if isinstance(item, Contest) else [item]:
                    say(f"  {' | '.join(filter(None, result.cells()))}")
                    results.add(row, result)
            results.conditions = entrants.conditions()
            if arguments.save:  # at once, so that a run that is cut short keeps what it has
                results.save(arguments.save)
    return results


def main() -> None:
    arguments = _arguments()
    try:
        results = Results.load(arguments.load) if arguments.load else _measure(arguments)
    except dunnock.DunnockError as error:
        raise SystemExit(str(error)) from None
    print(results.markdown())
    if arguments.chart:
        import chart

        chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
