"""The built-in tools. Each module runs in a worker, so each imports only what it needs."""
