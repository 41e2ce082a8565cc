"""The code that runs in a template or a worker. It imports next to nothing."""
