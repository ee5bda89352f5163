"""Text at the edge: tokenizers, templates, incremental decoding and stop strings."""

from dunnock.text.opening import open_tokenizer, read_tokenizer
from dunnock.text.stops import StopStrings
from dunnock.text.template import Template
from dunnock.text.tokenizer import Tokenizer

__all__ = ["StopStrings", "Template", "Tokenizer", "open_tokenizer", "read_tokenizer"]
