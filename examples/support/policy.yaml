# The only file that was added to run the package confined.
version: 1
import: [support.tools]
budget: {calls: 100}

settings: [DRY_RUN, "*_URL", S3_BUCKET]
credentials:
  CRM_TOKEN: crm.example.com
  STRIPE_API_KEY: api.stripe.com
  SHIPPING_API_KEY: shipping.example.com
  MAIL_API_KEY: mail.example.com

tools:
  find_customer:
    default: allow
    secrets: [CRM_TOKEN]
    network: [{host: crm.example.com, requests: ["GET /customers"]}]
  add_note:
    default: allow
    secrets: [CRM_TOKEN]
    network: [{host: crm.example.com, requests: ["POST /customers/*/notes"]}]

  get_order:
    default: allow
    files: {read: [data]}
  change_address:
    default: ask
    files: {write: [data]}

  list_charges:
    default: allow
    secrets: [STRIPE_API_KEY]
    network: [{host: api.stripe.com, requests: ["GET /v1/charges"]}]
  refund:
    default: allow
    rules:
      - ask: 'args.amount > 5000'
    secrets: [STRIPE_API_KEY]
    network: [{host: api.stripe.com, requests: ["POST /v1/refunds"]}]

  # boto3 signs each request, so these two hold their keys.
  read_invoice:
    default: allow
    secrets: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
    network: [s3.eu-west-1.amazonaws.com]
  save_summary:
    default: allow
    secrets: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
    network: [s3.eu-west-1.amazonaws.com]

  send_email:
    default: allow
    destinations: [to]
    secrets: [MAIL_API_KEY]
    network: [{host: mail.example.com, requests: ["POST /messages"]}]
  track_parcel:
    default: allow
    secrets: [SHIPPING_API_KEY]
    network: [{host: shipping.example.com, requests: ["GET /track"]}]

  search_help: allow
  return_deadline: allow
