"""Dunnock beside its peers, in turns on one machine. Prints the tables of docs/performance.md."""

import argparse
from pathlib import Path

import captured
import home_trained
import methods
import published

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=["published", "home-trained", "captured", "methods"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument(
    "--stream-mixer",
    type=Path,
    metavar="FILE",
    help="a model.py with GPT.from_config, forward_with_states and step, to measure as well",
)
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=7)
arguments = parser.parse_args()
if arguments.only in (None, "published"):
    published.measure(arguments.model, arguments.threads, arguments.rounds)
if arguments.only in (None, "home-trained"):
    home_trained.measure(arguments.threads, arguments.rounds)
if arguments.only in (None, "captured"):
    captured.measure(arguments.threads, arguments.rounds, arguments.stream_mixer)
if arguments.only in (None, "methods"):
    methods.measure(arguments.model, arguments.threads, arguments.rounds)
