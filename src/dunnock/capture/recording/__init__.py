"""One run of a module, written down as what each position computes.

labels.py     which column and position each element is; `shadows.py` keeps them by storage
trace.py      the nodes, and what they read
rows.py       records an op within positions
pairs.py      records one over pairs of them, as `pair_formulas.py`, until `attention.py` sums
guards.py     which tokens truly chose an expert
control.py    whether Python may read a value
"""
