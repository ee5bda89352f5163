"""Jobs that are done with a model."""
