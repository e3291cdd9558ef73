from __future__ import annotations

from llamaloom.chat.overflow import drop_oldest

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def kept(names, limit):
    """Run the strategy on messages that count one token each."""
    messages = [{"role": ROLES[name[0]], "content": name} for name in names.split()]
    return " ".join(message["content"] for message in drop_oldest(messages, len, limit))


def test_turns_are_dropped_down_to_half_of_their_room():
    assert kept("s u1 a1 u2 a2 u3 a3 u4 a4 u5 a5 u6", 11) == "s u4 a4 u5 a5 u6"


def test_a_call_goes_or_stays_with_its_results():
    history = "u1 a1 u2 a2 t2 t2 a2 u3 a3 t3"
    assert kept(history, 9) == "u3 a3 t3"
    assert kept(history, 13) == "u2 a2 t2 t2 a2 u3 a3 t3"


def test_system_messages_stay_wherever_they_are():
    assert kept("s1 u1 a1 s2 u2 a2 u3", 4) == "s1 s2 u3"


def test_a_long_turn_loses_its_oldest_rounds_and_keeps_its_question():
    assert kept("s u1 a1 u2 a2 t2 a3 t3 t3 a4 t4", 6) == "s u2 a4 t4"


def test_the_last_turn_stays_even_if_it_does_not_fit():
    assert kept("s u1 a1 u2", 1) == "s u2"
