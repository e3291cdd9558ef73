"""Order messages whose fields are known, and the instruction for extracting them."""

from __future__ import annotations

import json
from random import Random
from typing import Any

SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "customer": {"type": "string"},
        "city": {"type": "string"},
        "product": {"type": "string"},
        "quantity": {"type": "integer"},
        "shipping": {"type": "string", "enum": ["standard", "express", "overnight"]},
        "paid": {"type": "boolean"},
    },
    "required": ["customer", "city", "product", "quantity", "shipping", "paid"],
    "additionalProperties": False,
}

_FIRST = (
    "Amara", "Bruno", "Chloe", "Dmitri", "Elena", "Farid", "Grace", "Hiro", "Ingrid", "Jonas",
    "Keiko", "Liam", "Marta", "Nadia", "Oscar", "Priya", "Rosa", "Samuel", "Tariq", "Vera",
)  # fmt: skip
_LAST = (
    "Okafor", "Silva", "Martin", "Petrov", "Rossi", "Haddad", "Chen", "Tanaka", "Larsen", "Weber",
    "Murphy", "Kowalski", "Nguyen", "Patel", "Garcia", "Brown", "Novak", "Dubois", "Kim", "Evans",
)  # fmt: skip
_CITIES = (
    "Lisbon", "Oslo", "Denver", "Nairobi", "Osaka", "Toronto", "Madrid", "Leeds", "Perth", "Lima",
    "Vienna", "Boston", "Dublin", "Cairo", "Seattle", "Munich", "Naples", "Cape Town", "Prague",
)  # fmt: skip
_PRODUCTS = (
    "desk lamps", "wool blankets", "garden chairs", "coffee grinders", "yoga mats", "notebooks",
    "bicycle pumps", "frying pans", "phone chargers", "umbrellas", "picture frames", "backpacks",
    "water bottles", "alarm clocks", "paint brushes", "door handles", "bath towels", "keyboards",
)  # fmt: skip
_ORDERS = (
    "Hello, this is {customer}. I would like {quantity} {product} sent to {city}.",
    "{customer} rang from {city} this morning and asked for {quantity} {product}.",
    "Please deliver {quantity} {product} to our {city} office, care of {customer}.",
    "New order for the {city} depot: {product}, {quantity} of them, placed by {customer}.",
    "My name is {customer} and my shop in {city} needs another {quantity} {product}.",
    "We met {customer} at the fair, who wants {quantity} {product} for a hotel in {city}.",
)
_SHIPPING = (
    "Use {shipping} shipping.",
    "They should go by {shipping} delivery.",
    "The {shipping} service will do.",
    "Book the {shipping} courier.",
)
_PAYMENT = {
    True: ("The invoice is already paid.", "It was paid by card.", "Everything has been paid."),
    False: ("It is not paid yet.", "The bill is still unpaid.", "Nothing has been paid so far."),
}
_ASIDES = (
    "The side entrance is easier for vans.",
    "Thanks for the catalogue, by the way.",
    "Last time one box arrived damp.",
    "Nobody is in on Wednesday afternoons.",
    "Any colour is fine except orange.",
    "Recycled packaging would be appreciated.",
    "Sorry for the late notice.",
)

_INSTRUCTION = """\
You work in the order office of a wholesaler. Each message that you receive describes exactly one \
order. Read it and reply with one JSON object on a single line, and nothing else.

The object has these fields, in this order:
- customer: the first and last name of the person who placed the order, spelled as in the message.
- city: the city that the goods go to, without a street, a building or a country.
- product: what was ordered, in the words of the message, in lower case and without the number.
- quantity: how many were ordered, as a whole number.
- shipping: standard, express or overnight, whichever the message names.
- paid: true if the order has been paid for, and false if payment is still to come.

Messages come from email, from telephone notes and from our sales staff, so their style varies. \
Ignore greetings, apologies and remarks about packaging, colours or opening hours. Never guess a \
value and never copy one from the examples below.
"""


def order(random: Random) -> tuple[str, dict[str, Any]]:
    """A message and the fields that it holds."""
    fields: dict[str, Any] = {
        "customer": f"{random.choice(_FIRST)} {random.choice(_LAST)}",
        "city": random.choice(_CITIES),
        "product": random.choice(_PRODUCTS),
        "quantity": random.randrange(2, 120),
        "shipping": random.choice(SCHEMA["properties"]["shipping"]["enum"]),
        "paid": random.random() < 0.5,
    }
    rest = [random.choice(part) for part in (_SHIPPING, _PAYMENT[fields["paid"]], _ASIDES)]
    random.shuffle(rest)
    return " ".join([random.choice(_ORDERS), *rest]).format(**fields), fields


def instruction(random: Random) -> str:
    """The rules and three worked examples: about 500 tokens."""
    examples = (order(random) for _ in range(3))
    return _INSTRUCTION + "".join(
        f"\nMessage: {text}\nReply: {json.dumps(fields)}\n" for text, fields in examples
    )
