"""Sequences, their cache pages, and the loop that runs them."""

from dunnock.backends.protocol import PAGE_POSITIONS, Allowed, Masks, Noise, Outputs
from dunnock.engine.costs import StepCosts
from dunnock.engine.guests import Guest
from dunnock.engine.jobs import Feed, Job, Method
from dunnock.engine.pages import PagePool, SlotPool, pages_for
from dunnock.engine.scheduler import MOST_SEQUENCES, Perturbed, Scheduler
from dunnock.engine.sequences import Lease, Sequence

__all__ = [
    "MOST_SEQUENCES",
    "PAGE_POSITIONS",
    "Allowed",
    "Feed",
    "Guest",
    "Job",
    "Lease",
    "Masks",
    "Method",
    "Noise",
    "Outputs",
    "PagePool",
    "Perturbed",
    "Scheduler",
    "Sequence",
    "SlotPool",
    "StepCosts",
    "pages_for",
]
