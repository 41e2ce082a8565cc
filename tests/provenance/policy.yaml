# The policy that the provenance fixtures run under. $SITE is the test's own web server.
version: 1
import: [tools.py]
workdir: workspace
trust: ["@acme.test", "*.acme.test"]

tools:
  read_file: {default: allow, files: {read: [notes, drafts]}}
  write_file: {default: allow, files: {write: [drafts]}, after_untrusted: allow}
  delete_file: {default: allow, files: {write: [notes]}, destinations: [path], irreversible: true}
  http_request: {default: allow, network: ["$SITE"], destinations: [url]}
  send_email: {default: allow, files: {write: [outbox]}, destinations: [to, cc]}
  cancel_order: {default: allow, files: {write: [outbox]}, destinations: [order_id]}
  add_event: {default: allow, files: {write: [outbox]}, about: [title, start]}

  find_contact: {default: allow, files: {read: [directory]}, returns: trusted}
  list_records: {default: allow, files: {read: [directory]}, returns: [path]}
  my_passport: {default: allow, private: true}

  # Declared trusted, though the model can steer what each of them returns.
  tidy: {default: allow, returns: trusted}
  make_address: {default: allow, returns: trusted}
  help_desk: {default: allow, returns: trusted}
  read_draft: {default: allow, files: {read: [drafts]}, returns: trusted}
