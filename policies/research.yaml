# Reads a few sites and keeps notes. It reaches no other host, not even by a redirect.
version: 1
workdir: workspace
files: {write: [.]}
limits: {timeout: 30s}
budget: {calls: 100}

tools:
  calculator: allow
  get_current_time: allow
  list_files: allow
  read_file: allow
  write_file: {default: allow, after_untrusted: allow}
  edit_file: {default: allow, after_untrusted: allow}

  http_request:
    default: deny
    network: ["*.wikipedia.org", docs.python.org]    # with no port: 80 and 443
    after_untrusted: allow      # a page may choose what is fetched next, from these hosts alone
    rules:
      - allow: 'args.method in ["GET", "HEAD"]'
      - deny: 'size(args.url) > 500 || args.body != null'
        reason: Use a short URL and no body.
      - deny: >-
          args.headers != null && (size(args.headers) > 3
          || args.headers.exists(name, size(name) + size(args.headers[name]) > 100))
        reason: Use at most three short headers.

tests:
  - {call: http_request, args: {url: "https://docs.python.org/3/"}, expect: allow}
  - {call: http_request, args: {url: "https://docs.python.org/3/", method: POST}, expect: deny}
