import boto3

from .settings import settings

s3 = boto3.client(
    "s3",
    region_name="eu-west-1",
    endpoint_url=settings.s3_url,
    aws_access_key_id=settings.aws_access_key_id,
    aws_secret_access_key=settings.aws_secret_access_key.get_secret_value(),
)


def read_invoice(order_id: int) -> str:
    """Fetch the text of an order's invoice."""
    found = s3.get_object(Bucket=settings.s3_bucket, Key=f"invoices/{order_id}.txt")
    return found["Body"].read().decode()


def save_summary(ticket: int, summary: str) -> str:
    """File the summary of a ticket."""
    s3.put_object(Bucket=settings.s3_bucket, Key=f"tickets/{ticket}.txt", Body=summary.encode())
    return "Saved."
