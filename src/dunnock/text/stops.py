"""Stop strings, matched on text as it arrives."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, holding back whatever may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        text = self._held + text
        # The match that ends first wins, and then the longest. Only that order gives the same
        # result wherever the tokens happen to break.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
