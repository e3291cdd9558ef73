"""Stop strings beside reasoning, partial values, and showing the schema."""

import pydantic
import pytest

import llamaloom as ll
from llamaloom.grammar.partial import partial_value
from tests.api.conversation.scripts import Script
from tests.api.scripts import says
from tests.support.tiny_models import CHATML

THINKS = CHATML + "{% if opened %}<think>{% endif %}{# </think> #}"


class Order(pydantic.BaseModel):
    name: str = pydantic.Field(description="Who placed it.")
    sizes: list[int]


@pytest.fixture(scope="module")
def llm(tiny_models):
    with ll.LLM(tiny_models["attention"], threads=1, chat_template=THINKS) as opened:
        yield opened


@pytest.mark.parametrize(
    ("opened", "written", "stop", "reasoning", "text"),
    [
        (True, "An End: helps.</think>Look. End: x", "End:", "An End: helps.", "Look. "),
        (False, "<think>An End: helps.</think>Look. End: x", "End:", "An End: helps.", "Look. "),
        (True, "a\nb</think>\n\nOne\nTwo", "\n", "a\nb", "One"),
        (False, "<think>a</think>b<c", "<", "a", "b"),
        (False, "<th End: x", "End:", "", "<th "),
        (False, "<tx and on", "<t", "", ""),
    ],
)
def test_a_stop_string_ends_only_the_answer(llm, opened, written, stop, reasoning, text):
    options = {"stop": stop, "template_options": {"opened": opened}}
    whole = llm.chat("Hi", logits_processor=says(written), **options)
    with llm.stream_chat("Hi", logits_processor=says(written), **options) as stream:
        streamed = "".join(event.text for event in stream if isinstance(event, ll.TextEvent))
    assert (whole.reasoning, whole.text, streamed, whole.stop) == (reasoning, text, text, stop)
    assert len(whole.tokens) <= written.rindex(stop) + len(stop) + 1


@pytest.mark.parametrize("method", ["stream_chat", "stream_complete"])
def test_a_stream_under_a_schema_gives_growing_values(llm, method):
    script = says('{"name":"Al","sizes":[12,3]}')
    options = {"schema": Order, "logits_processor": script, "force_tokens": False}
    with getattr(llm, method)("Hi", **options) as stream:
        events = list(stream)
    values = [event.partial for event in events]
    assert [
        value for value, after in zip(values, [*values[1:], 0], strict=True) if value != after
    ] == [
        {},
        *({"name": name} for name in ("", "A", "Al")),
        *({"name": "Al", "sizes": sizes} for sizes in ([], [12], [12, 3])),
    ]
    assert stream.result.value == Order(**values[-1])
    assert events[-1] == ll.TextEvent("}")


def test_text_that_no_schema_holds_has_no_partial_value(llm):
    events = llm.stream_chat("Hi", logits_processor=says("[1]"))
    assert [event.partial for event in events] == [None] * 3


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", None),
        ("[1.5e", []),
        ("[1,-", [1]),
        ('["a 1', ["a 1"]),
        ('["\\\\",1', ["\\"]),
        ("[tr", []),
    ],
)
def test_a_partial_value_holds_nothing_that_may_yet_change(text, value):
    assert partial_value(text) == value


@pytest.mark.parametrize("show", [None, True])
def test_the_schema_is_shown_with_its_descriptions_when_asked(llm, show):
    script = Script('{"name":"Al","sizes":[]}')
    result = llm.chat(
        "Hi", system="Rules.", schema=Order, show_schema=show, logits_processor=script
    )
    assert result.value == Order(name="Al", sizes=[])
    system = script.prompts[0].partition("\nuser\n")[0]
    assert system.startswith("system\nRules.")
    assert ("Who placed it." in system) == bool(show)


def test_saved_state_covers_the_schema_that_is_shown(llm, tmp_path):
    options = {"schema": {"const": 1}, "show_schema": True, "reasoning_budget": 0}
    talk = llm.conversation("Hi", **options)
    talk.save(tmp_path / "talk", state=True)
    llm.clear_cache()
    talk.load(tmp_path / "talk")
    usage = talk.send().usage
    assert usage.cached_tokens == usage.prompt_tokens - 1 > 60
