"""Dunnock beside its peers, in turns on one machine. Prints the tables of docs/performance.md."""

import argparse

import home_trained
import published

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=["published", "home-trained"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=7)
arguments = parser.parse_args()
if arguments.only != "home-trained":
    published.measure(arguments.model, arguments.threads, arguments.rounds)
if arguments.only != "published":
    home_trained.measure(arguments.threads, arguments.rounds)
