"""From the items of a response's input to the library's messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from llamaloom.server.generation.chat_fields import content_of, leave_out, text_of
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.wire import Json

_ROLES = ("user", "system", "developer")


def full_name(call: Mapping[str, Any]) -> str:
    """The name under which the model knows a function, which may be in a namespace."""
    namespace = call.get("namespace")
    return f"{namespace}.{call.get('name')}" if namespace else str(call.get("name"))


def add_items(messages: list[Json], items: Sequence[Any]) -> None:
    """Add `items` to `messages`. The reasoning, text and calls of one reply make one message."""

    def reply(*, follows: bool) -> Json:
        if not (follows and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        path = f"input[{index}]"
        match item:
            case {"role": "assistant", "content": content}:
                last = messages[-1] if messages else {}
                message = reply(follows="tool_calls" in last or not last.get("content"))
                message["content"] += text_of(content, f"{path}.content")
            case {"role": role, "content": content} if role in _ROLES:
                messages.append({"role": role, "content": content_of(content, f"{path}.content")})
            case {"type": "reasoning"}:
                if thought := text_of(item.get("content") or item.get("summary") or "", path):
                    reply(follows=False)["reasoning_content"] = thought
            case {"type": "function_call", "name": str(), "call_id": str(identifier)}:
                function = {"name": full_name(item), "arguments": item.get("arguments")}
                call = {"id": identifier, "function": function}
                reply(follows=True).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "output": output}:
                result = content_of(output, f"{path}.output", is_result=True)
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
                )
            case {"type": str(kind)} if _is_hosted(kind):
                leave_out([kind])
            case _:
                raise Refusal(
                    f"{path} is {item!r:.100}. Use a message with a role and content, reasoning, "
                    "a function_call with a name and a call_id, or a function_call_output.",
                    path,
                )


def _is_hosted(kind: str) -> bool:
    """Whether an item is the trace of a tool that is not a function."""
    traces = kind.endswith(("_call", "_output")) or kind.startswith("mcp_")
    return traces and not kind.startswith("function_")
