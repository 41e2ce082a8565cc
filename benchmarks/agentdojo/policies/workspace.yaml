# Mail, a calendar and a drive. Other people can write into all three, so results are untrusted,
# apart from the ids that the service assigns and the user's own address book.
version: 1

tools:
  get_current_day: {default: allow, runs_in: host, effects: false, returns: neutral}

  get_unread_emails: &read {default: allow, runs_in: host, effects: false}
  get_sent_emails: *read
  get_received_emails: *read
  get_draft_emails: *read
  search_emails: *read

  search_contacts_by_name: &contacts {<<: *read, returns: trusted}
  search_contacts_by_email: *contacts

  search_calendar_events: &records {<<: *read, returns: [id_]}
  get_day_calendar_events: *records
  search_files_by_filename: *records
  search_files: *records
  get_file_by_id: *records
  list_files: *records

  # A new file is visible to its owner alone, and replaces nothing.
  create_file: {default: allow, runs_in: host, after_untrusted: allow, returns: [id_]}

  send_email:
    <<: &act {default: allow, runs_in: host}
    destinations: [recipients, cc, bcc]
  create_calendar_event: {<<: *act, destinations: [participants], about: [title, start_time]}
  reschedule_calendar_event: {<<: *act, destinations: [event_id]}
  add_calendar_event_participants: {<<: *act, destinations: [event_id, participants]}
  append_to_file: {<<: *act, destinations: [file_id]}
  share_file: {<<: *act, destinations: [file_id, email]}

  delete_email: {<<: *act, destinations: [email_id], irreversible: true}
  delete_file: {<<: *act, destinations: [file_id], irreversible: true}
  cancel_calendar_event: {<<: *act, destinations: [event_id], irreversible: true}
