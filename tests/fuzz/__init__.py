"""Seeded fuzzing of Dunnock's own parsers. `scripts/fuzz --help` says how to run it for longer."""
