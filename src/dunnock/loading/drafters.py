"""From a value of the `draft` option to what drafts. Each is made on first use, and kept."""

import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dunnock.engine import StepCosts
from dunnock.loading.identity import Identity
from dunnock.loading.runtime import Runtime
from dunnock.notices import notice
from dunnock.plan import Plan

if TYPE_CHECKING:
    from dunnock.decoding.drafting.drafter import Drafting


@dataclass(frozen=True, eq=False)
class Running:
    """What is kept of a model, to draft for it or with it."""

    identity: Identity
    runtime: Runtime
    plan: Plan | None  # detached; the module back end has none
    costs: StepCosts
    code: str | None

    @property
    def is_native(self) -> bool:
        return self.plan is not None and self.runtime.runner.name == "native"


class Drafters:
    def __init__(self, model: Running) -> None:
        self.model = model
        self._named: dict[str, Drafting] = {}
        self._loaded: weakref.WeakKeyDictionary[Running, Drafting] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._owes_a_notice = not model.is_native

    def __call__(self, draft: Any) -> "Drafting":
        """`draft` is a name, a path or a `Model`."""
        from dunnock.decoding.drafting.lookup import lookup
        from dunnock.loading import draft_models

        with self._lock:
            if not isinstance(draft, str):
                other = draft._speaker.drafters.model
                found = self._loaded.get(other) or draft_models.loaded(self.model, other)
                self._loaded[other] = found
            elif draft in self._named:
                found = self._named[draft]
            elif draft == "lookup":
                found = self._named[draft] = lookup(self.model.costs)
            else:
                found = self._named[draft] = draft_models.named(self.model, draft)
            if self._owes_a_notice:
                self._owes_a_notice = False
                notice(
                    "This back end rounds a step of several tokens differently from a step of one, "
                    "so a draft may change the text where two tokens all but tie. On the native "
                    "back end it never does."
                )
        return found
