"""`sandbox serve`: the HTTP API and the web console."""
