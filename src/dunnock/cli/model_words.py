"""The words that make another command load the model that this one did."""

import argparse

from dunnock.cli.model_flags import add_model_flags

_ONLY_FOR_SPEED = ("threads", "cache_mb", "compile")


def model_words(arguments: argparse.Namespace) -> list[str]:
    """MODEL and the model flags that were given. No other flag is there, so no API key is."""
    parser = argparse.ArgumentParser()
    add_model_flags(parser)
    words = [] if arguments.model is None else [arguments.model]
    for name, default in vars(parser.parse_args([])).items():
        value, flag = getattr(arguments, name), f"--{name.replace('_', '-')}"
        if name == "model" or name in _ONLY_FOR_SPEED or value == default:
            continue
        if value is True:
            words.append(flag)
            continue
        for text in map(str, value if isinstance(value, list) else [value]):
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words
