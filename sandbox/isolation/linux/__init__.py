"""The wall: Landlock, seccomp, resource limits and a supervisor. Imported on Linux alone."""
