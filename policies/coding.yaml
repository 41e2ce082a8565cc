# Lets an agent work on the repository that holds this file: it reads all but the hidden paths,
# and edits and runs things with no prompt. It has no network, and cannot commit.
# Read its changes (git diff) before you run them yourself.
version: 1
files:
  read: [.]
  write: [src, tests]           # never "." itself, which holds this file, .git and .env
  hide: [.env, .env.*]
  forbid: [.git]                # git would obey the settings of a repository nested in a grant
limits: {timeout: 5m, memory: 2GB}
budget: {calls: 500}

tools:
  read_file: allow
  list_files: allow

  # The wall bounds what an injected instruction can do here, so these need not ask.
  write_file: {default: allow, after_untrusted: allow}
  edit_file: {default: allow, after_untrusted: allow}
  delete_file: {default: allow, after_untrusted: allow}
  run_command:
    default: allow
    after_untrusted: allow
    env:                        # keep caches out of the folders that are read-only
      PYTEST_ADDOPTS: -p no:cacheprovider
      PYTHONDONTWRITEBYTECODE: "1"
      RUFF_NO_CACHE: "true"
      GIT_OPTIONAL_LOCKS: "0"

tests:
  - {call: run_command, args: {argv: [python, -m, pytest]}, expect: allow}
