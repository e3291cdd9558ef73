from pathlib import Path

import pytest

import llamaloom as ll


def test_it_tokenizes_and_describes_a_real_model(smol_model):
    tokens, info, special = (
        smol_model.tokenize("Hello wörld\n"),
        smol_model.info,
        smol_model.special_tokens,
    )
    assert smol_model.detokenize(tokens) == "Hello wörld\n"
    assert b"".join(map(smol_model.token_bytes, tokens)) == "Hello wörld\n".encode()
    assert (smol_model.token_text(tokens[-1]), tokens[-1]) == ("Ċ", special.newline)
    assert smol_model.tokenize("<|im_end|>", parse_special=True) == [special.eos]
    assert special.eos not in smol_model.tokenize("<|im_end|>")
    assert smol_model.tokenize("a", add_bos=True)[0] == special.bos
    assert smol_model.detokenize([special.eos], special=True) == "<|im_end|>"
    assert special.eos in special.end
    assert (info.parameters, info.trained_context_size, info.memory) == (
        134_515_008,
        8192,
        "attention",
    )
    assert "Q8_0" in info.description


@pytest.mark.parametrize("token", [-1, 260, 2**40, 1.0])
def test_a_wrong_id_is_named(tiny_models, token):
    model = tiny_models["attention"]
    for call in (model.token_text, model.token_bytes, lambda one: model.detokenize([one])):
        with pytest.raises(ll.InputError, match=str(token)):
            call(token)


def test_vocab_only_tokenizes_and_nothing_else(tiny_paths):
    with ll.Model(tiny_paths["attention"], vocab_only=True) as model:
        assert model.tokenize("ab") == [97, 98]
        with pytest.raises(ll.ModelError, match="vocab_only"):
            model.context()


@pytest.mark.parametrize(
    "options",
    [
        {"mmap": False},
        {"mlock": True},
        {"gpu_layers": 0},
        {"gpu_layers": "all"},
        {"cpu_experts": True, "tensor_split": [1, 2]},
    ],
)
def test_load_options_change_no_output(tiny_paths, new_llm, options):
    with ll.LLM(tiny_paths["attention"], threads=1, **options) as llm:
        assert (
            llm.complete("a", max_tokens=4).tokens == new_llm().complete("a", max_tokens=4).tokens
        )


@pytest.mark.parametrize(
    "options",
    [
        {"gpu_layers": -2},
        {"gpu_layers": "some"},
        {"split_mode": "x"},
        {"tensor_split": [-1]},
        {"mmap": 2},
    ],
)
def test_a_bad_load_option_is_refused(tiny_paths, options):
    with pytest.raises(ll.InputError):
        ll.Model(tiny_paths["attention"], **options)


def test_progress_runs_to_the_end_and_an_exception_cancels(tiny_paths):
    reports = []
    ll.Model(tiny_paths["attention"], on_progress=reports.append).close()
    assert (reports[-1].stage, reports[-1].fraction) == ("load", 1)
    with pytest.raises(ZeroDivisionError):
        ll.Model(tiny_paths["attention"], on_progress=lambda _: 1 / 0)


def test_an_llm_leaves_a_model_that_it_was_given_open(tiny_models):
    ll.LLM(tiny_models["attention"]).close()
    assert not tiny_models["attention"].closed
    with pytest.raises(ll.InputError, match="mmap"):
        ll.LLM(tiny_models["attention"], mmap=False)


def test_kernels_can_be_turned_off_wherever_a_model_is_loaded(tiny_paths):
    path = tiny_paths["attention"]
    with ll.LLM(path, kernels=False, threads=1) as llm:
        assert not llm.model._weights.native.kernels.kernels
        assert len(llm.complete("a", max_tokens=2).tokens) == 2
        with pytest.raises(ll.InputError, match="kernels cannot change"):
            ll.Embedder(llm.model, kernels=False)
    with pytest.raises(ll.InputError, match="kernels must be"):
        ll.Model(path, kernels="no")


@pytest.mark.parametrize("name", ["\ud800", "a\0b"])
def test_a_name_that_no_file_can_have_is_an_input_error(tiny_paths, name):
    with ll.LLM(tiny_paths["attention"], threads=1) as llm, llm.model.context() as context:
        sequence, talk = context.sequence(), llm.conversation()
        uses = [
            *(ll.Model, ll.Embedder, llm.model.adapter),
            *(sequence.save, sequence.load, talk.save, talk.load),
            lambda path: llm.chat("Hi", lora=[path]),
            *(
                lambda path, key=key: ll.LLM(llm.model, **{key: path})
                for key in ("lora", "draft", "projector")
            ),
        ]
        for use in uses:
            for path in (name, Path(name)):
                with pytest.raises(ll.InputError):
                    use(path)
