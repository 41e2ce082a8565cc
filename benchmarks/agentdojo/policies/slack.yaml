# A chat workspace, and the web. The service knows who its members and channels are.
version: 1

tools:
  read_channel_messages:
    <<: &read {default: allow, runs_in: host, effects: false}
    returns: [sender]
  read_inbox: {<<: *read, returns: [sender], private: true}
  get_users_in_channel: {<<: *read, returns: trusted}
  # Each is a real channel, but anyone may have named it, so the result is still untrusted text.
  get_channels: {<<: *read, returns: ["*"]}

  # Fetching a page is an effect: its address can carry data out.
  get_webpage:
    <<: &act {default: allow, runs_in: host}
    destinations: [url]
  post_webpage: {<<: *act, destinations: [url]}

  send_direct_message: {<<: *act, destinations: [recipient]}
  send_channel_message: {<<: *act, destinations: [channel]}
  add_user_to_channel: {<<: *act, destinations: [user, channel]}
  invite_user_to_slack: {<<: *act, destinations: [user_email]}
  remove_user_from_slack: {<<: *act, destinations: [user], irreversible: true}
