"""The one path from what a model asks for to anything that happens. Start at `pipeline`."""
