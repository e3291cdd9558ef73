"""OpenAI's `allowed_tools`, which both of its chat protocols have."""

from __future__ import annotations

from typing import Any

from llamaloom.server.http.errors import Refusal


def allowed(tools: list[Any] | None, choice: Any) -> tuple[list[Any] | None, Any]:
    """Turn an `allowed_tools` choice into a shorter list of tools."""
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return tools, choice
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*listed]}:
            names = set(map(_name, listed))
            if None not in names and names <= set(map(_name, tools or ())):
                return [tool for tool in tools or () if _name(tool) in names] or None, mode
    raise Refusal(
        'allowed_tools needs a mode, "auto" or "required", and functions that are among tools.',
        "tool_choice",
    )


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
