from datetime import date
from typing import Any

from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from .settings import settings

engine = create_engine(settings.database_url)
Session = sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    placed: Mapped[date]
    address: Mapped[str]


class Address(BaseModel):
    street: str
    city: str


def get_order(order_id: int) -> dict[str, Any]:
    """Read an order."""
    with Session() as session:
        order = session.get_one(Order, order_id)
        return {"id": order.id, "placed": order.placed, "address": order.address}


def change_address(order_id: int, address: Address) -> str:
    """Change where an order is sent."""
    with Session.begin() as session:
        session.get_one(Order, order_id).address = f"{address.street}, {address.city}"
    return "Changed."
