"""NumPy's values as options."""

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.api.llm.llm import LLMOptions
from llamaloom.api.options import ChatOptions

ARRAY = np.array([1, 2])


@pytest.fixture(scope="module")
def llm(tiny_paths):
    with ll.LLM(tiny_paths["attention"], threads=1) as llm:
        yield llm


def test_an_array_for_any_single_value_is_an_input_error(llm, tiny_paths):
    path = tiny_paths["attention"]
    calls = [
        (llm.chat, "a", ChatOptions.__optional_keys__ - {"penalty_tokens"}),
        (llm.map, ["a"], ["template"]),
        (llm.model.tokenize, "a", ["add_bos", "parse_special"]),
        (llm.model.detokenize, [1], ["special"]),
        (ll.LLM, path, LLMOptions.__optional_keys__ - {"tensor_split"}),
        (ll.Model, path, ["vocab_only", "check_memory"]),
    ]
    for call, first, names in calls:
        for name in names:
            with pytest.raises(ll.InputError):
                call(first, **{name: ARRAY})


def test_numpys_scalars_and_lists_mean_what_pythons_do(llm):
    plain = {"max_tokens": 3, "ignore_eos": True, "repeat_penalty": 1.5, "penalty_tokens": [1, 2]}
    given = {name: np.array(value)[()] for name, value in plain.items()}
    assert llm.complete("a", **given).tokens == llm.complete("a", **plain).tokens
