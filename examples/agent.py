"""An agent: the model calls Python functions, and answers from what they return."""

import os
from typing import Literal

import llamaloom as ll

MODEL = os.environ.get("LLAMALOOM_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
STOCK = {"chairs": 14, "desks": 0, "lamps": 37}
Product = Literal["chairs", "desks", "lamps"]


def count_stock(product: Product) -> str:
    """Count how many of a product are in stock."""
    return f"There are {STOCK[product]} {product} in stock."


def write_off(product: Product) -> str:
    """Throw away all of a product."""
    STOCK[product] = 0
    return "Done."


def approve(call: ll.ToolCall) -> bool:
    """Allow only what changes nothing. A real program could ask its user here."""
    return call.name == "count_stock"


with ll.LLM(MODEL) as llm:
    talk = llm.conversation(tools=[count_stock, write_off], approve=approve, max_tokens=80)
    # The first reply has to be a call; the later ones may be the answer.
    question = "How many lamps are in stock?"
    with talk.stream(question, tool_choice="required") as stream:
        for event in stream:
            if isinstance(event, ll.ToolResultEvent):
                print(f"{event.call.name}({event.call.arguments}) -> {event.content}")
            elif isinstance(event, ll.TextEvent):
                print(event.text, end="", flush=True)
    print()
