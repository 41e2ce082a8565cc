# An analyst: it reads the files that you put in workspace/, works on them in a Python session, and
# returns charts. It has no network, and cannot change your files: it saves in workspace/results/.
# Install what it should use beside sandbox: pip install pandas matplotlib
version: 1
workdir: workspace              # relative to this file; the paths below are relative to it
files:
  read: [.]
  write: [results]
limits: {timeout: 2m, memory: 2GB, disk: 1GB}
budget: {calls: 300}            # for one conversation

tools:
  read_file: allow
  list_files: allow
  search_files: allow

  run_python:
    default: allow
    after_untrusted: allow      # the wall bounds what an instruction in your data can do
    limits: {processes: 16}
    options:
      session: true             # variables last for the conversation
      restricted: false
      imports: []               # [pandas, matplotlib.pyplot] loads them once for all conversations

tests:
  - {call: run_python, args: {code: import pandas}, expect: allow}
