"""Images on real native code: tiles, non-causal attention, M-RoPE, and M-RoPE on hybrid memory."""

import asyncio
import json
import random
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import llamaloom as ll
from benchmarks.image_agreement import VIEWER, cases
from llamaloom.chat.format import ChatConfig
from llamaloom.chat.images import LEFT_OUT
from llamaloom.engine.cpu import threads
from llamaloom.native.projector import Projector
from tests.support.tiny_vision import (
    FAMILIES,
    file_of,
    picture,
    reference_logprobs,
    url_of,
    write_pair,
    write_projector,
)

CAT, DOG = picture(1), picture(2)
SHORT = {"max_tokens": 6, "logprobs": 0, "temperature": 0}
CLOSE = 0.03


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: write_pair(tmp_path_factory.mktemp("vision"), name) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def seeing(paths, opened):
    def make(family="tiles", **options):
        return opened(ll.LLM(paths[family], **{"threads": 1, "context_size": 512, **options}))

    return make


def logprobs(result):
    return [entry.logprob for entry in result.logprobs]


def assert_as_reference(path, parts, result):
    expected = reference_logprobs(path, parts, result.tokens)
    np.testing.assert_allclose(logprobs(result), expected, atol=CLOSE)


def test_two_images_give_what_llama_cpps_own_helper_gives(seeing, paths, family):
    parts = ["Is ", CAT, " like ", picture(2, (24, 72)), "?"]
    result = seeing(family).chat(parts, **SHORT)
    assert_as_reference(paths[family], parts, result)
    swapped = reference_logprobs(paths[family], ["Is ", DOG, *parts[2:]], result.tokens)
    assert np.abs(swapped - logprobs(result)).max() > 2 * CLOSE


@pytest.mark.parametrize("name", ["numbered", "numbered-m-rope", "aligned"])
def test_later_images_are_laid_out_as_llama_cpp_lays_them_out(opened, tmp_path, name):
    path = write_pair(tmp_path, name)
    llm = opened(ll.LLM(path, threads=1, context_size=1024))
    parts = ["Is ", CAT, " like ", picture(2, (24, 40)), CAT, "??", CAT, "?"]
    result = llm.chat(parts, **SHORT)
    assert_as_reference(path, parts, result)
    prompt = llm._requests.chat_format.prompt(parts, ChatConfig())
    if name == "numbered":
        text = bytes(token for token in prompt.tokens if token < 128).decode()
        assert re.findall("<image_id>(.)", text) == list("0123")
    elif name == "numbered-m-rope":
        numbers = [chunk.shape.grid.offsets[3, 1] for chunk in prompt.chunks.values()]
        assert numbers == [0, 1, 2, 3]


def test_a_photo_that_must_lie_in_one_batch_is_scaled_down_until_it_does(opened, tmp_path):
    path, parts = write_pair(tmp_path, "any-size"), [picture(1, (1920, 1080)), "Hi"]
    result = opened(ll.LLM(path, threads=1, batch_size=512)).chat(parts, **SHORT)
    assert 450 < result.usage.prompt_tokens < 600
    expected = reference_logprobs(path, parts, result.tokens, image_max_tokens=512)
    np.testing.assert_allclose(logprobs(result), expected, atol=CLOSE)
    whole = opened(ll.LLM(path, threads=1, batch_size=2048)).chat(parts, max_tokens=1)
    assert whole.usage.prompt_tokens > 1024


def test_smolvlm_gives_transformers_prompt_and_answer():
    png, question = cases()[5]
    with ll.LLM(VIEWER, threads=1, context_size=1024) as llm:
        result = llm.chat([png, question], max_tokens=24)
        again = llm.chat([png, "Why?"], max_tokens=1)
    # These two are what transformers gives in float32.
    assert (result.usage.prompt_tokens, result.text) == (346, " The shapes are yellow and orange.")
    assert again.usage.prompt_tokens - again.usage.cached_tokens < 10


@pytest.mark.parametrize("seed", range(2))
def test_requests_that_come_and_go_at_random_get_what_they_would_alone(seeing, paths, family, seed):
    draw = random.Random(seed)
    sizes = {"context_size": 256, "pool_size": 256, "batch_size": draw.choice((16, 24, 64))}
    llm = seeing(family, sequences=3, draft=paths[family], **sizes)
    images = [picture(1, (40, 16)), picture(2, (64, 24))]
    streams = []
    for _ in range(10):
        parts = [draw.choice(images), draw.choice(["a" * 20, *images]), draw.choice(images), "Hi"]
        options = {**SHORT, "max_tokens": draw.randint(1, 40), "priority": draw.randint(0, 2)}
        streams.append((parts, llm.stream_chat(parts, **options)))
        if draw.random() < 0.3:
            streams.pop(draw.randrange(len(streams)))[1].close()
    for parts, stream in streams:
        list(stream)
        assert_as_reference(paths[family], parts, stream.result)


def test_a_second_question_encodes_and_computes_none_of_the_image(seeing, paths, family):
    llm = seeing(family, full_window=True)
    first = llm.chat([CAT, "What is this?"], **SHORT)
    llm.chat([CAT, "Is it a cat?"], **SHORT)
    before = llm.stats().computed_tokens
    result = llm.chat([CAT, "Describe it."], **SHORT, speculate=False)
    tail = len("Describe it.") + len("E\nSassistant\n")
    # Recurrent memory goes on from the image's last cell, before the token that closes it.
    tail += family == "hybrid-m-rope"
    assert result.usage.prompt_tokens - result.usage.cached_tokens == tail
    assert llm.stats().computed_tokens - before == tail + 5
    assert (llm.stats().encoded_images, first.usage.cached_tokens) == (1, 0)
    assert_as_reference(paths[family], [CAT, "Describe it."], result)


def test_the_second_question_finds_the_image_where_memory_cannot_rewind(seeing, family):
    llm = seeing(family)
    llm.chat([CAT, "What is this? Say it in more words than a window holds."], **SHORT)
    usage = llm.chat([CAT, "Why?"], **SHORT).usage
    assert usage.prompt_tokens - usage.cached_tokens <= len("Why?") + len("EE\nSassistant\n")


def test_another_picture_or_salt_never_hits(seeing, family):
    llm = seeing(family)
    llm.chat([CAT, "Hi"], **SHORT)
    nearly = CAT.copy()
    nearly.putpixel((55, 39), (0, 0, 0))
    assert llm.chat([nearly, "Hi"], **SHORT).usage.cached_tokens <= len("BSuser\n") + 2
    assert llm.chat([CAT, "Hi"], **SHORT, cache_salt="other").usage.cached_tokens == 0
    assert llm.stats().encoded_images == 3


def test_an_image_behind_other_text_is_computed_but_not_encoded_again(seeing):
    llm = seeing()
    llm.chat([CAT, "Hi"], **SHORT)
    llm.chat([CAT, "Hi"], system="Be brief.", **SHORT)
    assert llm.stats().encoded_images == 1
    llm.clear_cache()
    llm.chat([CAT, "Hi"], **SHORT)
    assert llm.stats().encoded_images == 2


def test_images_batch_with_text_and_each_is_computed_once(seeing, paths, family):
    llm = seeing(family, sequences=8)
    prompts = [[image, f"{n} Why?"] for image in (CAT, DOG) for n in range(3)] + ["Hi", "Ho"]
    results = list(llm.map(prompts, **SHORT))
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_reference(paths[family], list(prompt), result)
    stats = llm.stats()
    assert stats.encoded_images == 2
    tail = len("0 Why?EE\nSassistant\n")
    assert sum(r.usage.prompt_tokens - r.usage.cached_tokens > tail for r in results[:6]) == 2


@pytest.mark.parametrize("cache_bytes", [0, 1 << 24])
def test_a_small_pool_pauses_parks_and_replays_images(seeing, paths, family, cache_bytes):
    llm = seeing(
        family, context_size=256, pool_size=256, batch_size=16, sequences=4, cache_bytes=cache_bytes
    )
    prompts = [[f"{n % 3}", picture(n % 3, (56, 24)), "?" * n] for n in range(6)]
    results = list(llm.map(prompts, **{**SHORT, "max_tokens": 120}))
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_reference(paths[family], prompt, result)
    assert llm.stats().pauses


def test_a_non_causal_image_must_fit_one_batch(seeing):
    with pytest.raises(ll.InputError, match=r"16 tokens .* batch holds 8\. Raise batch_size"):
        seeing("non-causal", batch_size=8, sequences=1).chat([CAT, "Hi"])


def test_a_shift_drops_an_image_whole(seeing, family):
    llm = seeing(family, context_size=128, overflow=ll.Shift(size=10))
    result = llm.chat([CAT, "a" * 60, DOG, "Hi"], max_tokens=100)
    assert len(result.tokens) == 100
    assert result.usage.shifted_tokens >= result.usage.prompt_tokens - 28


def test_an_image_that_cannot_fit_is_an_overflow(seeing):
    llm = seeing("m-rope", context_size=64)
    for overflow in ("raise", "shift"):
        with pytest.raises(ll.ContextOverflowError, match="context holds 64"):
            llm.chat([picture(0, (80, 80)), "Hi"], overflow=overflow)
    assert llm.stats().encoded_images == 0


def test_penalties_processors_and_predictors_see_only_the_vocabulary(seeing, paths):
    seen = []

    class Predictor:
        reset = staticmethod(seen.extend)

        def predict(self, tokens, limit):
            seen.extend(tokens)
            return tokens[-3:]

    llm = seeing("hybrid-m-rope")
    options = {"repeat_penalty": 1.3, "dry": True, "speculate": Predictor(), **SHORT}
    result = llm.chat([CAT, "Hi"], logits_processor=lambda t, _: seen.extend(t), **options)
    assert result.drafts.proposed
    assert 0 < max(seen) < llm.model.info.vocabulary_size
    assert_as_reference(paths["hybrid-m-rope"], [CAT, "Hi"], result)


def test_schemas_tools_and_images_in_results(seeing):
    def look(up: bool):
        """Take a picture."""
        return picture(3)

    llm = seeing(context_size=2048)
    assert llm.chat([file_of(CAT), "Is it?"], schema=bool).value in (True, False)
    talk = llm.conversation(tools=[look], max_rounds=1, max_tokens=99)
    talk.send([file_of(CAT), "Look."], tool_choice="look")
    assert talk.messages[2]["content"][0]["type"] == "image_url"
    assert llm.stats().encoded_images == 2
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"up": True}}]},
        {"role": "tool", "content": ["Here:", DOG]},
    ]
    llm.chat(messages, tools=[look], max_tokens=1)
    assert llm.stats().encoded_images == 3


def test_a_conversation_notes_a_result_that_cannot_be_read(seeing):
    def look(up: bool):
        """Take a picture."""
        return picture(3, (400, 1))

    talk = seeing(context_size=2048).conversation(tools=[look], max_rounds=1, max_tokens=99)
    talk.send("Look.", tool_choice="look")
    talk.send({"role": "tool", "content": b"<svg/>"}, tool_choice="none")
    results = [message["content"] for message in talk.messages if message["role"] == "tool"]
    assert results == [[{"type": "text", "text": LEFT_OUT}]] * 2


def test_a_result_that_only_names_images_is_data(seeing):
    found = [{"type": "image", "url": "a.png", "image": "b.png"}]
    call = {"role": "assistant", "tool_calls": [{"name": "search"}]}
    talk = seeing().conversation([call, {"role": "tool", "content": found}], max_tokens=1)
    assert talk.send().usage.prompt_tokens > len(json.dumps(found))


def test_every_form_of_an_image_gives_the_same(seeing, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(data := file_of(CAT))
    forms = [CAT, path, data, {"type": "image", "image": path}]
    forms += [
        {"type": "image_url", "image_url": url} for url in (url_of(data), {"url": url_of(data)})
    ]
    llm = seeing()
    results = [llm.chat([{"role": "user", "content": [form, "Hi"]}], **SHORT) for form in forms]
    assert len({tuple(result.tokens) for result in results}) == 1
    assert llm.stats().encoded_images == 2


def test_text_is_never_opened_and_markers_beside_an_image_stay_text(seeing, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(file_of(CAT))
    llm = seeing()
    for part in ({"type": "image", "image": str(path)}, {"type": "image_url", "image_url": "x"}):
        with pytest.raises(ll.InputError, match=r"must be a data URL.*pathlib\.Path"):
            llm.chat([part, "Hi"])
    sizes = [llm.chat([CAT, t], max_tokens=0).usage.prompt_tokens for t in ("", "<|im_end|>")]
    assert sizes[1] - sizes[0] == len("<|im_end|>")


def test_a_bad_image_fails_its_own_row(seeing):
    rows = seeing().map([[CAT, "a"], [file_of(DOG)[:900], "b"], [DOG, "c"]], max_tokens=1)
    errors = [row.error for row in rows]
    assert (errors[0], errors[2]) == (None, None)
    assert isinstance(errors[1], ll.InputError)
    assert "messages[0].content[0] is damaged" in str(errors[1])


def test_text_goes_on_while_an_image_is_encoded_and_a_dropped_one_stops(seeing, monkeypatch):
    llm, gate, encode = seeing(), threading.Event(), Projector.encode
    encoding = threading.Event()

    def held(*args):
        encoding.set()
        gate.wait()
        return encode(*args)

    monkeypatch.setattr(Projector, "encode", held)
    with llm.stream_chat([CAT, "Hi"], max_tokens=1):
        encoding.wait()
        assert len(llm.chat("Hi", max_tokens=3).tokens) == 3
    llm.chat("Ho", max_tokens=1)
    gate.set()
    llm.chat([DOG, "Hi"], max_tokens=1)
    assert llm.stats().encoded_images == 1


def test_an_image_holds_no_threads_while_it_is_scaled(seeing, monkeypatch):
    chunks, lent = Projector._chunks, []

    def noted(self, context, sizes, offset, pixels):
        if pixels:
            lent.append(threads._budget()._lent)
        return chunks(self, context, sizes, offset, pixels)

    monkeypatch.setattr(Projector, "_chunks", noted)
    llm = seeing()
    llm.chat([CAT, "Hi"], max_tokens=1)
    assert lent == [0]


def test_a_failed_encoding_fails_only_its_request(seeing, monkeypatch):
    llm = seeing(sequences=1)
    with monkeypatch.context() as patch:
        patch.setattr(Projector, "encode", lambda *_: 1 / 0)
        rows = list(llm.map([[CAT, "Hi"], "Hi"], max_tokens=1))
    assert [type(row.error) for row in rows] == [ZeroDivisionError, type(None)]
    assert llm.chat([CAT, "Hi"], max_tokens=1).tokens


def test_one_dispatch_runs_a_request_to_its_end(seeing):
    llm = seeing(dispatch="manual")
    with llm.stream_chat([CAT, "Hi"], max_tokens=2) as stream:
        llm.dispatch()
        list(stream)
    assert len(stream.result.tokens) == 2


@pytest.mark.parametrize("size", [(1, 1), (1, 60), (60, 1)])
def test_the_smallest_and_thinnest_images(seeing, family, size):
    assert seeing(family).chat([picture(0, size)], max_tokens=1).tokens


def test_async(paths):
    async def main():
        async with ll.AsyncLLM(paths["m-rope"], threads=1) as llm:
            asked = (llm.chat([CAT, question], max_tokens=2) for question in "abc")
            return await asyncio.gather(*asked), llm.stats().encoded_images

    results, encoded = asyncio.run(main())
    assert ([len(result.tokens) for result in results], encoded) == ([2, 2, 2], 1)


def test_a_projector_is_named_and_must_fit(tiny_paths, paths, tmp_path, new_llm):
    with pytest.raises(ll.InputError, match=r"content\[0\] is an image, but the model reads only"):
        new_llm().chat([CAT, "Hi"])
    fitting = write_projector(tmp_path / "a.gguf", "gemma3")
    assert new_llm(projector=fitting).chat([CAT, "Hi"], max_tokens=1).tokens
    with pytest.raises(ll.ModelError, match=r"b\.gguf as this model's projector.*mismatch"):
        new_llm(projector=write_projector(tmp_path / "b.gguf", "gemma3", width=96))
    with pytest.raises(ll.ModelError, match="tokens that the model does not have"):
        new_llm(projector=write_projector(tmp_path / "c.gguf", "idefics3")).chat([CAT, "Hi"])


def test_a_conversation_saves_its_images_and_their_state(seeing, family, tmp_path):
    (path := tmp_path / "dog.png").write_bytes(file_of(DOG))
    talk = seeing(family).conversation(**SHORT, regex="[a-z]{4}")
    talk.send([CAT, "What is this?"])
    talk.send([path, "And this?"])
    path.unlink()
    talk.save(saved := tmp_path / "talk.json", state=True)
    assert json.loads(saved.read_bytes().split(b"\0")[0])["version"] == 2

    other = (llm := seeing(family)).conversation(**SHORT, regex="[a-z]{4}")
    other.load(saved)
    assert other.messages == talk.messages
    expected, result = talk.send("Why?"), other.send("Why?")
    np.testing.assert_allclose(logprobs(result), logprobs(expected), atol=CLOSE)
    assert result.usage.prompt_tokens - result.usage.cached_tokens == len("Why?E\nSassistant\n")
    assert llm.stats().encoded_images == 0


def test_version_two_loads_and_is_saved_as_the_same_json(seeing, tmp_path):
    sample, llm = Path(__file__).parents[1] / "conversation" / "version-2.json", seeing()
    (talk := llm.conversation(max_tokens=1)).load(sample)
    talk.save(tmp_path / "talk.json")
    assert json.loads((tmp_path / "talk.json").read_bytes()) == json.loads(sample.read_bytes())
    talk.send("Why?")
    assert llm.stats().encoded_images == 1


def test_state_is_not_used_with_another_projector(seeing, tmp_path):
    talk = seeing().conversation([CAT, "Hi"], max_tokens=1)
    talk.save(tmp_path / "talk.json", state=True)
    llm = seeing(projector=write_projector(tmp_path / "other.gguf", "idefics3", seed=1))
    (other := llm.conversation(max_tokens=1)).load(tmp_path / "talk.json")
    assert other.send().usage.cached_tokens == len("BSuser\nFR")


def test_a_conversation_drops_old_images_to_fit(seeing):
    talk = seeing(context_size=300).conversation(max_tokens=2)
    for seed in range(4):
        talk.send([picture(seed), "Hi"])
    assert talk.dropped[0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
