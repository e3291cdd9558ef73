import functools

import pytest

import llamaloom as ll
from tests.support.tiny_models import KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def opened():
    """Closes, after the test, whatever it is called with."""
    held = []
    yield lambda resource: held.append(resource) or resource
    for resource in held:
        resource.close()


@pytest.fixture
def new_context(tiny_models, opened):
    def make(kind="attention", **options):
        return opened(tiny_models[kind].context(**{"threads": 1, **options}))

    return make


@pytest.fixture
def new_llm(tiny_models, opened):
    def make(kind="attention", **options):
        return opened(ll.LLM(tiny_models[kind], **{"threads": 1, **options}))

    return make


@pytest.fixture
def fresh_logits(new_context):
    """The logits of an untouched sequence, in a context of its own, after the given tokens."""
    context = functools.cache(new_context)

    def logits(kind, tokens, **options):
        with context(kind).sequence(**options) as sequence:
            return sequence.logits(tokens)

    return logits
