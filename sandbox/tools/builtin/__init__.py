"""The built-in tools. Each module runs in a worker, so each imports only what it needs.

A module may define `prepare`, which runs once when it is loaded, and `warm_up`, which a ready
worker runs while it waits, so that the pages which a call needs are already its own.
"""
