"""Narrower weights: rotation and rounding, given statistics."""
