"""How many fields of the extract job are right with and without `show_schema`."""

from __future__ import annotations

from random import Random

import llamaloom as ll
from benchmarks.jobs import GENERATOR
from benchmarks.texts import records

MEANINGS = {
    "customer": "The first and last name of the person who placed the order.",
    "city": "The city that the goods go to.",
    "product": "What was ordered, in lower case and without the number.",
    "quantity": "How many were ordered.",
    "shipping": "The kind of shipping that the message names.",
    "paid": "Whether the order has been paid for.",
}
PROPERTIES = records.SCHEMA["properties"]
SCHEMA = records.SCHEMA | {
    "properties": {name: PROPERTIES[name] | {"description": MEANINGS[name]} for name in PROPERTIES}
}


def main() -> None:
    random = Random(1)
    orders = [records.order(random) for _ in range(64)]
    systems = {"one line": "Extract the order as JSON.", "the job's": records.instruction(random)}
    with ll.LLM(GENERATOR, context_size=2048) as llm:
        for name, system in systems.items():
            for show in (False, True):
                options = {"system": system, "schema": SCHEMA, "show_schema": show}
                results = list(llm.map([text for text, _ in orders], max_tokens=160, **options))
                right = sum(
                    (result.value or {}).get(field) == value
                    for result, (_, fields) in zip(results, orders, strict=True)
                    for field, value in fields.items()
                )
                print(f"{name} instruction, show_schema={show}: {right} of {6 * len(orders)}")


if __name__ == "__main__":
    main()
