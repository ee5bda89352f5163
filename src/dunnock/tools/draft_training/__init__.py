"""Training an EAGLE head for a model, on what that model writes."""
