"""The Rust libraries panic on some unsound tokenizers, and a panic is no `Exception`."""

from dunnock.errors import DunnockError


def unsound(error: BaseException, source: str) -> BaseException:
    """What to raise for anything that a call into a library raised."""
    if type(error).__name__ != "PanicException" and not isinstance(error, Exception):
        return error  # such as Ctrl-C
    return DunnockError(f"{source} is not a sound tokenizer: {error!s:.200}. Copy it again.")
