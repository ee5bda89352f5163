"""Decoding methods, as generators for the engine's loop."""
