version: 1
tools:
  calculator: allow
  get_current_time: ask
