"""Stands between tools and web hosts, in a process of its own, and holds their credentials."""
