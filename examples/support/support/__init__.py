"""The tools of a web shop's support agent."""
