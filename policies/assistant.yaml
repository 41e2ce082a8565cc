# A general assistant with a folder of its own and no network.
# After an edit, run: sandbox policy check && sandbox policy test
version: 1
workdir: workspace              # relative to this file; the paths below are relative to it
files: {write: [.]}             # for the file and code tools; write includes read
limits: {timeout: 30s, memory: 512MB}
budget: {calls: 100}            # for one conversation

tools:                          # a tool that is not listed is hidden and denied
  calculator: allow
  get_current_time: allow
  read_file: allow
  list_files: allow

  run_python:
    default: allow
    files: {}                   # it only calculates, so it never needs to ask

  write_file:
    default: ask
    after_untrusted: allow      # drafts are free, also after reading a file
    rules:
      - allow: 'within(args.path, "drafts")'

  edit_file: ask
  delete_file: ask

tests:
  - {call: write_file, args: {path: drafts/letter.txt, content: Hello}, expect: allow}
  - {call: write_file, args: {path: drafts/../letter.txt, content: Hello}, expect: ask}
