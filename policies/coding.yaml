# Lets an agent work on the project that holds this file. Each run edits, builds and commits in a
# private copy, with no prompt and no network. Your folder is untouched until you apply the changes.
version: 1
workspace: copy
files:
  write: [.]
  read: []                      # toolchains, and whatever else it needs outside this folder
  hide:                         # absent from the copy; a line with "!" makes an exception
    - "**/.env"
    - "**/.env.*"
    - "**/.env[-_~]*"
    - "**/*.env"
    - "**/.envrc"
    - "**/.direnv"
    - "**/.dev.vars"
    - "**/.npmrc"
    - "**/.pypirc"
    - "**/.netrc"
    - "**/.pgpass"
    - "**/.git-credentials"
    - "**/.aws"
    - "**/.gnupg"
    - "**/.kube"
    - "**/.ssh"
    - "**/.docker/config.json"
    - "**/id_rsa"
    - "**/id_ecdsa"
    - "**/id_ed25519"
    - "**/*.key"
    - "**/*.pem"
    - "**/*.p12"
    - "**/*.pfx"
    - "**/*.jks"
    - "**/*.tfvars"
    - "**/*.tfstate*"
    - "**/credentials.json"
    - "**/credentials.toml"
    - "**/service-account*.json"
    - "**/secrets.json"
    - "**/secrets.toml"
    - "**/secrets.y*ml"
    - "!**/.env.example"
    - "!**/.env.sample"
    - "!**/.env.template"
    - "!**/node_modules"
    - "!**/site-packages"
limits: {timeout: 10m, memory: 4GB, disk: 4GB}
budget: {calls: 500}

tools:
  read_file: allow
  list_files: allow
  search_files: allow

  # An injected instruction can change only the copy, so these need not ask.
  write_file: {default: allow, after_untrusted: allow}
  edit_file: {default: allow, after_untrusted: allow}
  delete_file: {default: allow, after_untrusted: allow}
  run_command:
    default: allow
    after_untrusted: allow
    limits: {cpu: 1h, processes: 256}
    env: {}
  check_command: allow
  stop_command: allow

  request_access: ask           # opens one host for the run, such as a package index
  apply_changes: ask            # shows you the whole diff

tests:
  - {call: run_command, args: {argv: [python, -m, pytest]}, expect: allow}
  - {call: apply_changes, args: {}, expect: ask}
