"""`sandbox serve`: the HTTP API and the web console. Only `tokens` works without the extra."""
