"""The stages between a row of logits and the draw. `table.py` says how to add one."""
