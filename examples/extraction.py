"""Turn free text into typed records, with all the texts in shared batches."""

import os
from typing import Literal

from pydantic import BaseModel, Field

import llamaloom as ll

MODEL = os.environ.get("LLAMALOOM_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
NOTES = [
    "Ada Moreno ordered 3 chairs for her office in Lisbon.",
    "Please send 12 lamps to Kenji Sato in Osaka.",
    "Nairobi: Grace Otieno wants 2 desks by Friday.",
]


class Order(BaseModel):
    customer: str = Field(max_length=40)
    city: str = Field(max_length=40)
    product: Literal["chairs", "desks", "lamps"]
    quantity: int = Field(ge=1, le=999)


with ll.LLM(MODEL) as llm:
    rules = "Extract the order as JSON with customer, city, product and quantity."
    for result in llm.map(NOTES, system=rules, schema=Order):
        print(result.error or repr(result.value))
