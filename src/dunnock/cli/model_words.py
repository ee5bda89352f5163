"""The words that make another command load the model that this one did."""

import argparse

from dunnock.cli.model_flags import add_model_flags, chosen_source

_NAMING = ("model", "ckpt", "source", "model_tag", "step")
_ONLY_FOR_SPEED = ("threads", "cache_mb", "compile")


def model_words(arguments: argparse.Namespace) -> list[str]:
    """MODEL and the model flags that were given. No other flag is there, so no API key is."""
    parser = argparse.ArgumentParser()
    add_model_flags(parser)
    # With no MODEL, the environment or the folder decided, and another shell's may differ.
    is_named = any(getattr(arguments, name) is not None for name in _NAMING)
    words = [] if is_named else [str(chosen_source(arguments))]
    words += [] if arguments.model is None else [arguments.model]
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
