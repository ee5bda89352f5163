"""Speculation: guessing the next tokens cheaply, for the model to check in one step."""
