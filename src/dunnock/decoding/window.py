"""Keeping a growing text within the context: the three overflow modes."""


class Window:
    def __init__(self, context: int, overflow: str) -> None:
        self.context = context
        self._crop = overflow == "crop"
        self._size = context if self._crop else max(context // 2, 1)

    def visible(self, tokens: list[int]) -> list[int]:
        """The part of a text that the model is given."""
        return tokens if len(tokens) <= self.context else tokens[-self._size :]

    def notice(self, prompt_length: int) -> str | None:
        """Cropping a text as it grows is what was asked for, and needs no word."""
        if prompt_length > self.context:
            return (
                f"The prompt has {prompt_length} tokens and the context is {self.context}, so the "
                f"model sees only its last {self._size}."
            )
        if self._crop:
            return None
        return (
            f"The text has filled the context of {self.context} tokens, so the window now slides: "
            f"it restarts from the last {self._size} each time. Set overflow to crop or stop to "
            "change that."
        )
