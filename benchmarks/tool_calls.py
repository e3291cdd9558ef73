"""Counts the required tool calls that are valid, and those that are right.

Run `python -m benchmarks.tool_calls [SOURCE]`. The expected calls come from the same templates as
the questions, which a model wrote.
"""

from __future__ import annotations

import sys
from typing import Annotated, Any, Literal

import jsonschema
from pydantic import Field

import llamaloom as ll
from llamaloom.chat.tools.definitions import as_tools

CITIES = ("Oslo", "Lima", "Cairo", "Hanoi", "Perth", "Quito", "Dakar", "Riga", "Pune", "Bern")


def get_weather(city: str) -> None:
    """Get the current weather in a city."""


def multiply(a: int, b: int) -> None:
    """Multiply two numbers."""


def set_timer(minutes: Annotated[int, Field(ge=1, le=120)]) -> None:
    """Start a timer."""


def switch_light(room: Literal["kitchen", "bedroom"], on: bool) -> None:
    """Turn the light in a room on or off."""


def book_hotel(city: str, nights: int) -> None:
    """Book a hotel room."""


def cases() -> list[tuple[str, str, dict[str, Any]]]:
    """Fifty different questions, each with the tool and the arguments that answer it."""
    found: list[tuple[str, str, dict[str, Any]]] = []
    for n, city in enumerate(CITIES, 2):
        room, on = ("kitchen", "bedroom")[n % 2], n % 4 < 2
        verb = ("Turn", "Switch", "Please turn")[n % 3]
        light = f"{verb} {'on' if on else 'off'} the {room} light."
        found += [
            (f"What is the weather in {city}?", "get_weather", {"city": city}),
            (f"What is {n * 7} times {n + 9}?", "multiply", {"a": n * 7, "b": n + 9}),
            (f"Remind me in {n * 5} minutes.", "set_timer", {"minutes": n * 5}),
            (light, "switch_light", {"room": room, "on": on}),
            (
                f"I need a hotel in {city} for {n} nights.",
                "book_hotel",
                {"city": city, "nights": n},
            ),
        ]
    return found


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    """Print the counts for `source`."""
    functions = [get_weather, multiply, set_timer, switch_light, book_hotel]
    schemas = {name: tool.parameters for name, tool in as_tools(functions).items()}
    questions = cases()
    valid = named = right = 0
    with ll.LLM(source) as llm:
        prompts = [question for question, _, _ in questions]
        results = llm.map(prompts, tools=functions, tool_choice="required", max_tokens=400)
        for result, (question, name, arguments) in zip(results, questions, strict=True):
            calls = [(call.name, call.arguments) for call in result.tool_calls]
            fit = all(jsonschema.Draft202012Validator(schemas[n]).is_valid(a) for n, a in calls)
            valid += bool(calls) and fit and result.error is None
            named += [n for n, _ in calls] == [name]
            right += calls == [(name, arguments)]
            if calls != [(name, arguments)]:
                print(question, result.error or calls, file=sys.stderr)
    print(f"Of {len(questions)}: {valid} valid, {named} the right tool, {right} the right call")


if __name__ == "__main__":
    main(*sys.argv[1:])
