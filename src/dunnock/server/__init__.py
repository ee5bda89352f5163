"""A model behind OpenAI's API. `docs/serving.md` describes it."""

PLACES = 128  # requests that run or wait, unless the operator says otherwise
