# Put your mail server below, SMTP_PASSWORD in a .env beside this file, and a SQLite database at
# workspace/data/shop.db. Then, in this folder: sandbox run --model MODEL
version: 1
import: [tools.py]
workdir: workspace
limits: {timeout: 20s}
budget: {calls: 50}

tools:
  get_weather:
    default: allow
    network: ["geocoding-api.open-meteo.com:443", "api.open-meteo.com:443"]
    env:
      GEOCODING_URL: https://geocoding-api.open-meteo.com/v1/search
      FORECAST_URL: https://api.open-meteo.com/v1/forecast
    after_untrusted: allow      # all that it can tell the service is a short name
    rules:
      - deny: 'size(args.city) > 60'

  search_notes:
    default: allow
    files: {read: [notes]}

  query_database:
    default: allow
    files: {read: [data]}

  send_email:
    default: ask
    network: ["smtp.example.com:587"]
    env: {SMTP_HOST: smtp.example.com, SMTP_PORT: "587", SMTP_USER: agent@example.com}
    secrets: [SMTP_PASSWORD]
    destinations: [to]
    budget: {calls: 5}
    rules:
      - deny: 'domain(args.to) != "example.com"'
        reason: Mail goes to example.com addresses only.

tests:
  - {call: send_email, args: {to: team@example.com, subject: Hi, body: Hi}, expect: ask}
  - {call: send_email, args: {to: a@example.com.other.test, subject: Hi, body: Hi}, expect: deny}
