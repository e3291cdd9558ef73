"""The rules for an object's members, of which the optional ones may come in any order.

A model writes optional arguments as they occur to it. Under a fixed order, one that it had passed
over could not be written any more. The rules use llguidance's 64-bit rule parameter to remember
what has been written: a bit for each optional member, and two counters.
"""

from __future__ import annotations

from collections.abc import Sequence

from llamaloom.chat.tools.lark_rules import Rules

_BITS = 40
_OPTIONAL, _OTHERS, _REQUIRED = f"[0:{_BITS}]", f"[{_BITS}:48]", "[48:64]"


def members(
    rules: Rules,
    separator: str,
    *,
    required: Sequence[str],
    optional: Sequence[str],
    others: Sequence[str],
    least: int,
    most: int | None,
) -> str | None:
    """An expression for `required` in their order, any of `optional` once, and any of `others`.

    None if no number of members from `least` to `most` can be written.
    """
    # Those that get no bit may be repeated, which readers of JSON take as a correction.
    optional, others = optional[:_BITS], [*optional[_BITS:], *others]
    room = None if most is None else most - len(required)
    if room is not None and room <= len(optional):
        optional, others = optional if room > 0 else [], []
    needs_more = least > len(required)
    if (room is not None and room < 0) or (needs_more and not optional and not others):
        return None
    if not optional and not others:
        return f" {separator} ".join(required) or '""'

    steps = [(m, f"incr({_REQUIRED})", f"eq({_REQUIRED},{i})") for i, m in enumerate(required)]
    for bit, member in enumerate(optional):
        unused = f"bit_clear({bit})"
        if room is not None and room < len(optional):
            unused = f"and({unused},bit_count_lt({_OPTIONAL},{room}))"
        steps.append((member, f"set_bit({bit})", unused))
    # The counter stops at 255, so a limit above that is taken as 255.
    spare = "true" if room is None else f"lt({_OTHERS},{max(0, min(room - len(optional), 255))})"
    steps += [(member, f"incr({_OTHERS})", spare) for member in others]
    done = f"eq({_REQUIRED},{len(required)})"
    if needs_more:
        done = f"and({done},ne([0:48],0))"

    later = rules.reserve(parametric=True)
    first = rules.reserve(parametric=True) if separator else later
    for name, before in ((first, ""), (later, separator)):
        options = [f"{before} {member} {later}::{note} %if {test}" for member, note, test in steps]
        rules.define(name, " | ".join([*options, f'"" %if {done}']))
    return f"{first}::0"
