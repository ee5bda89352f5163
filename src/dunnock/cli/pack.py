"""Write one file that runs anywhere, with no PyTorch and no model code."""

import argparse

from dunnock.cli.model_flags import add_model_flags, described_model
from dunnock.notices import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, running=False)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        help="The pack to write, such as model.dunnock. Only another pack is ever replaced.",
    )
    parser.add_argument(
        "--bits", metavar="N", type=int, help="8 or 4 narrows the weights; 0 keeps them as stored."
    )
    parser.add_argument(
        "--draft",
        metavar="HEAD",
        help="A file from train-draft to include. `--draft head` then runs the pack with it.",
    )


def execute(arguments: argparse.Namespace) -> int:
    from dunnock.tools.pack import pack

    packed = pack(described_model(arguments), arguments.output, arguments.bits, arguments.draft)
    width = f"at {packed.bits} bits" if packed.bits else "as stored"
    model = f"{packed.family}, {packed.parameters:,} parameters {width}"
    logger.info("Wrote %s (%.1f MB): %s", packed.path, packed.size / 1e6, model)
    return 0
