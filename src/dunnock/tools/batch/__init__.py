"""Answering every row of a file, on this machine or on Ray. `docs/batch.md` describes it."""
