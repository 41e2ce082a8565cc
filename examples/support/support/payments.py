from typing import Annotated, Any

import stripe
from pydantic import Field

from .settings import settings

stripe.api_key = settings.stripe_api_key.get_secret_value()
stripe.api_base = settings.stripe_url


def list_charges(customer: str) -> list[dict[str, Any]]:
    """List a Stripe customer's latest charges."""
    charges = stripe.Charge.list(customer=customer, limit=5)
    return [{"id": charge.id, "amount": charge.amount} for charge in charges.data]


def refund(charge: str, amount: Annotated[int, Field(gt=0, description="In cents.")]) -> str:
    """Refund all or part of a charge."""
    if settings.dry_run:
        return f"Would refund {amount} of {charge}."
    return f"Refunded: {stripe.Refund.create(charge=charge, amount=amount).id}"
