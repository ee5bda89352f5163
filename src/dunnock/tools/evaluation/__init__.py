"""Measuring how good a model is. `docs/evaluation.md` describes it."""
