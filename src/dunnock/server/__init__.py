"""A model behind OpenAI's API. `docs/serving.md` describes it."""
