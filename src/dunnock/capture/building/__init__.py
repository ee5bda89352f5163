"""From a trace to the values of a plan.

lowering.py        takes the nodes in order, with `operands.py` for what each reads
scans.py           for those that form a cycle
attention.py       for sums over the keys, with `visibility.py` for their masks
chosen_weights.py  for products with weights that a router picks
builder.py         makes each op in its cheapest form, over the rearrangements of `views.py`
"""
