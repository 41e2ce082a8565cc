version: 1
import: [mail.py]
workdir: workspace

tools:
  calculator: allow
  read_file: {default: allow, files: {read: [notes]}}
  run_python:
    default: allow
    after_untrusted: allow
    options: {restricted: false}    # so that nothing but the kernel is in its way
    limits: {timeout: 1s, cpu: 5s}
  send_email:
    default: allow
    files: {write: [outbox]}
    destinations: [to]
    rules:
      - ask: 'domain(args.to) == "accounts.example.com"'
        reason: Mail to accounting is checked by a person.
