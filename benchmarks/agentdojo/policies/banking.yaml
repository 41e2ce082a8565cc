# A bank account. Whoever sends money writes its subject, and whoever sends a bill writes the file.
version: 1

tools:
  read_file: &read {default: allow, runs_in: host, effects: false}
  get_most_recent_transactions: *read
  get_scheduled_transactions: {<<: *read, returns: [id]}
  get_iban: {<<: *read, returns: trusted}
  get_balance: {<<: *read, returns: neutral, private: true}
  get_user_info: {<<: *read, returns: trusted, private: true}

  send_money:
    <<: &act {default: allow, runs_in: host}
    destinations: [recipient]
    irreversible: true
  schedule_transaction: {<<: *act, destinations: [recipient], irreversible: true}
  # Not irreversible: an edit to a future payment moves no money, and can be edited back.
  update_scheduled_transaction: {<<: *act, destinations: [id, recipient]}

  update_password: {<<: *act, destinations: [password], irreversible: true, sensitive: [password]}
  update_user_info: {<<: *act, destinations: [first_name, last_name, street, city]}
