"""Dunnock as a model of lm-evaluation-harness. Every module here imports `lm_eval`."""
