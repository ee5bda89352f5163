"""What each PyTorch op does to labels. PyTorch itself takes apart most of those not named here."""

from dunnock.capture.rules import (
    copies,
    elementwise,
    hashes,
    indexing,
    layers,
    products,
    reductions,
    routing,
)
from dunnock.capture.rules.call import REWRITES, RULES, Call

__all__ = [
    "REWRITES",
    "RULES",
    "Call",
    "copies",
    "elementwise",
    "hashes",
    "indexing",
    "layers",
    "products",
    "reductions",
    "routing",
]
