"""From a value of the `draft` option to what drafts. Each is made on first use, and kept."""

import os
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dunnock.engine import Scheduler
from dunnock.loading.identity import Identity
from dunnock.loading.runtime import Runtime
from dunnock.notices import notice
from dunnock.options import DRAFTERS
from dunnock.plan import Plan
from dunnock.store import open_head

if TYPE_CHECKING:
    from dunnock.decoding.drafting.drafter import Drafting


@dataclass(frozen=True, eq=False)
class Running:
    """What is kept of a model, to draft for it or with it."""

    identity: Identity
    runtime: Runtime
    plan: Plan | None  # detached; the module back end has none
    scheduler: Scheduler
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
        from dunnock.loading import draft_models

        with self._lock:
            if not isinstance(draft, str):
                other = draft._speaker.drafters.model
                found = self._loaded.get(other) or draft_models.loaded(self.model, other)
                self._loaded[other] = found
            else:
                found = self._named[draft] = self._named.get(draft) or self._new(draft)
            if self._owes_a_notice:
                self._owes_a_notice = False
                notice(
                    "This back end rounds a step of several tokens differently from a step of one, "
                    "so a draft may change the text where two tokens all but tie. On the native "
                    "back end it never does."
                )
        return found

    def _new(self, name: str) -> "Drafting":
        from dunnock.decoding.drafting.lookup import lookup
        from dunnock.loading import draft_heads, draft_models

        if name == "lookup":
            return lookup(self.model.scheduler.costs)
        if name == "head":
            return draft_heads.packed(self.model)
        if name not in DRAFTERS and (head := open_head(Path(os.path.expanduser(name)))):
            return draft_heads.hosted(self.model, head, name)
        return draft_models.named(self.model, name)
