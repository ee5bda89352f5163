"""Narrower weights: rotation and rounding, given statistics.

`int8.py` narrows a plan to 8 bits, and `int4.py` narrows that plan again. For 4 bits, `probing.py`
exposes each matrix's inputs, `moments.py` sums them up, and `feedback.py` rounds the matrix.
Nothing here runs a plan: `loading/narrowing.py` and `loading/calibration.py` do.
"""
