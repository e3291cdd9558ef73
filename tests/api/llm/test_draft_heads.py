import logging
import tempfile

import gguf
import numpy as np
import pytest

import llamaloom as ll
from llamaloom.engine.speculation import draft_head, likely_tokens
from llamaloom.engine.speculation.network import Network
from llamaloom.engine.speculation.suffix import SuffixProposer
from llamaloom.engine.speculation.throttle import Throttle
from llamaloom.native.context import NativeContext
from tests.api.llm.test_concurrency import together
from tests.api.scripts import noise
from tests.support import tiny_heads
from tests.support.head_reference import draft_logits
from tests.support.tiny_models import write_halves, write_model
from tests.support.tiny_vision import picture, write_pair

HEADS = ("own", "tied", "file", "shared", "eagle", "eagle on a hybrid")
DEPTH = 3


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each kind of head, a model and the options that it needs."""

    def place(name="tiny.gguf"):
        return tmp_path_factory.mktemp("heads") / name

    found = {
        "own": (write_model(place(), "qwen35", head=True), {}),
        "tied": (write_model(place(), "qwen35", head=True, tied=True), {}),
        "right": (tiny_heads.make_agree(write_model(place(), "qwen35", head=True)), {}),
        "file": (write_model(place(), "qwen35"), {}),
        "shared": (write_model(place(), "gemma4", tied=True), {}),
        "eagle": (write_model(place()), {"draft": tiny_heads.write_eagle(place())}),
        "eagle on a hybrid": (
            write_model(place(), "qwen35"),
            {"draft": tiny_heads.write_eagle(place(), (0, 1, 2), tokens=())},
        ),
    }
    tiny_heads.write_mtp(found["file"][0].with_name("mtp-tiny.gguf"))
    tiny_heads.write_assistant(found["shared"][0].with_name("mtp-tiny.gguf"))
    return found


@pytest.fixture
def headed(files, opened):
    def make(name, **options):
        path, own = files[name]
        own = {} if options.get("speculate") is False else own
        return opened(ll.LLM(path, **{"threads": 1, "sequences": 4, **own, **options}))

    return make


@pytest.fixture
def always(monkeypatch, caplog):
    """Has the head alone draft, and always DEPTH tokens. It must never fail."""
    monkeypatch.setattr(SuffixProposer, "offer", lambda *_: None)
    monkeypatch.setattr(
        Throttle, "lengths", lambda _, chances, **__: [min(DEPTH, len(c)) for c in chances]
    )
    yield
    assert not [one for one in caplog.get_records("call") if one.levelno >= logging.WARNING]


@pytest.fixture
def batches(monkeypatch):
    """The head's batches, each as its spans and its logits."""
    found, run = [], Network._run

    def recorded(self, spans):
        found.append((spans, (rows := run(self, spans)).copy()))
        return rows

    monkeypatch.setattr(Network, "_run", recorded)
    return found


@pytest.fixture
def drafts(monkeypatch, batches):
    """Each draft of a lone request, as the tokens before it and the logits of its steps."""
    found, propose = [], Network.propose

    def recorded(self, offers):
        first, made = len(batches), propose(self, offers)
        rows = np.concatenate([rows for _, rows in batches[first:]])
        found.append((list(next(iter(offers)).tape.tokens), rows))
        return made

    monkeypatch.setattr(Network, "propose", recorded)
    return found


def rows_read(batches):
    return sum(len(span.tokens) for spans, _ in batches for span in spans)


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, True) for name in (*HEADS, "right")), ("own", False)]
)
def test_a_heads_logits_are_those_of_llama_cpps_own_order_of_calls(
    files, headed, opened, always, drafts, name, kernels
):
    llm = headed(name, kernels=kernels, batch_size=48)
    first = llm.complete(noise(70), max_tokens=9)
    # This one begins on cached cells, and in the middle of what the head has read.
    llm.complete(noise(70) + first.tokens + noise(5, 1), max_tokens=6)
    weights, (_, options) = llm.model._weights, files[name]
    eagle = options and opened(ll.Model(options["draft"], kernels=kernels))._weights
    head = eagle or weights.head or weights
    kind = "eagle" if eagle else "shared" if name == "shared" else "mtp"
    layers = llm._requests.runtime.backend._taps
    assert len(drafts) >= 3
    for tokens, ours in drafts:
        theirs = draft_logits(kind, weights.native, head.native, tokens, len(ours), layers)
        np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_a_good_head_saves_steps_and_a_hybrid_copies_and_replays_nothing(
    headed, always, monkeypatch
):
    plain = headed("right", speculate=False).complete(noise(8), max_tokens=100)
    saves, save = [], NativeContext.save
    monkeypatch.setattr(NativeContext, "save", lambda *a, **k: saves.append(a) or save(*a, **k))
    llm = headed("right")
    drafted = llm.complete(noise(8), max_tokens=100)
    assert drafted.tokens == plain.tokens
    assert drafted.drafts.accepted > 50 and drafted.drafts.refuted > 3
    assert llm.stats().steps == 100 - drafted.drafts.accepted
    assert (len(saves), llm.stats().replayed_tokens) == (0, 0)


@pytest.mark.parametrize("name", ["right", "shared", "eagle"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1, "seed": 3, "repeat_penalty": 1.3, "ignore_eos": True},
        {"regex": "[a-z]{9}, and then [a-z]{20}", "max_tokens": 50},
        {"overflow": "shift", "max_tokens": 50},
    ],
    ids=["greedy", "sampled", "grammar", "shifts"],
)
def test_a_head_changes_no_token_of_requests_that_share_a_prefix(headed, always, name, options):
    prompts = [noise(30) + noise(1 + seed, seed) for seed in range(6)]
    sizes = {"dispatch": "manual", "context_size": 64 if "overflow" in options else 128}
    plain, llm = headed(name, speculate=False, **sizes), headed(name, **sizes)
    for _ in range(2):
        expected, found = (
            together(one, prompts, **{"max_tokens": 20, **options}) for one in (plain, llm)
        )
        assert [one.tokens for one in found] == [one.tokens for one in expected]
        assert sum(one.drafts.proposed for one in found) > 6
        prompts = [
            prompt + one.tokens[:15] + [65] for prompt, one in zip(prompts, found, strict=True)
        ]


@pytest.mark.parametrize("name", ["own", "shared", "eagle"])
def test_a_head_goes_on_when_the_pool_has_grown(headed, always, cpu_sizes, name):
    llm = headed(name)
    llm.complete(noise(8), max_tokens=4)
    drafted = llm.complete(noise(1100), max_tokens=8)
    assert llm.stats().allocated_cells > 1024
    assert (
        drafted.tokens == headed(name, speculate=False).complete(noise(1100), max_tokens=8).tokens
    )
    assert drafted.drafts.proposed >= 12


def test_a_head_drafts_under_an_adapter(headed, always, tmp_path):
    lora = write_halves(tmp_path / "lora.gguf", "blk.1.attn_v", (4, 64), (64, 4), "qwen35")
    plain, llm = headed("right", speculate=False), headed("right")
    found = [llm.complete(noise(30), max_tokens=30, lora=one) for one in ((), lora)]
    assert found[1].tokens == plain.complete(noise(30), max_tokens=30, lora=lora).tokens
    assert found[1].tokens != found[0].tokens
    assert found[1].drafts.proposed > 15


def test_a_head_drafts_behind_an_image(opened, always, tmp_path):
    path = tiny_heads.make_agree(write_pair(tmp_path, "hybrid-m-rope", head=True))
    plain, llm = (opened(ll.LLM(path, threads=1, speculate=one)) for one in (False, "auto"))
    for question in ("What?", "Why?"):
        found, expected = (
            one.chat(["See ", picture(1), question], max_tokens=30) for one in (llm, plain)
        )
        assert found.tokens == expected.tokens
        assert found.drafts.accepted > 10
    assert llm.stats().replayed_tokens == 0


@pytest.mark.parametrize("name", ["right", "file", "shared", "eagle"])
def test_a_head_drafts_on_a_gpu(gpu, headed, always, name):
    gpu(256 << 20)
    drafted = headed(name).complete(noise(20), max_tokens=20)
    assert drafted.tokens == headed(name, speculate=False).complete(noise(20), max_tokens=20).tokens
    assert drafted.drafts.proposed > 12


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["right", "shared"])
def test_a_head_computes_only_the_logits_of_likely_tokens(
    headed, always, batches, monkeypatch, name
):
    monkeypatch.setattr(likely_tokens, "_COMMON", 128)
    drafted = headed(name).complete(noise(8), max_tokens=30)
    assert drafted.tokens == headed(name, speculate=False).complete(noise(8), max_tokens=30).tokens
    computed = {*range(4), drafted.tokens[0] // 32}
    assert {token // 32 for token in np.isfinite(batches[0][1][0]).nonzero()[0]} == computed


def test_a_head_reads_nothing_until_it_drafts_and_then_only_the_end(
    headed, batches, monkeypatch, always
):
    monkeypatch.setattr(draft_head, "BACKLOG", 40)
    llm = headed("own")
    llm.complete(noise(200), max_tokens=2)
    assert not batches
    llm.complete(noise(200, 1), max_tokens=3)
    assert rows_read(batches) == 40 + 1


@pytest.mark.parametrize(("salt", "rows"), [("", range(5, 20)), ("other", range(105, 120))])
def test_a_head_does_not_read_a_tenants_prefix_again(headed, always, batches, salt, rows):
    llm = headed("own")
    first = llm.complete(noise(100), max_tokens=4)
    batches.clear()
    llm.complete(noise(100) + first.tokens + noise(3), max_tokens=3, cache_salt=salt)
    assert rows_read(batches) in rows


def test_a_head_that_is_always_wrong_is_soon_left_alone(headed, monkeypatch):
    monkeypatch.setattr(SuffixProposer, "offer", lambda *_: None)
    monkeypatch.setattr(
        "llamaloom.engine.speculation.throttle.StepCosts.seconds", lambda _, rows: 0.7 + 0.3 * rows
    )
    monkeypatch.setattr(Network, "seconds", lambda _, lengths, __: 0.1 * max(lengths))
    llm = headed("own")
    early, late = (llm.complete(noise(8, n), max_tokens=n).drafts.proposed for n in (100, 900))
    # It is tried again now and then, since the text may have changed.
    assert 0 < early < 10 and 0 < late < 12


def test_a_sequence_drafts_with_the_head_around_saved_state(files, opened, always, tmp_path):
    context = opened(ll.Model(files["right"][0])).context(threads=1, sequences=3)
    plain = [token.id for token in context.sequence().generate(noise(20), max_tokens=40)]
    one, other = (context.sequence(speculate="auto") for _ in range(2))
    begun = [token.id for token in one.generate(noise(20), max_tokens=15)]
    one.save(tmp_path / "state")
    other.load(tmp_path / "state")
    before = context.stats()
    streams = [seq.generate(max_tokens=25) for seq in (one, other)]
    for place, tokens in enumerate(zip(*streams, strict=True), 15):
        assert [token.id for token in tokens] == [plain[place]] * 2
    assert begun == plain[:15]
    assert context.stats().drafts.accepted > before.drafts.accepted + 20
    assert context.stats().replayed_tokens < 25


def test_speculate_false_loads_no_head_and_keeps_no_snapshots(headed):
    for name in ("own", "file"):
        plain, llm = (headed(name, **one)._requests.runtime for one in ({"speculate": False}, {}))
        assert (plain.backend.rollback, llm.backend.rollback) == (0, 3)
        assert (plain.backend.tapped_width, llm.backend.tapped_width) == (0, 64)
        assert plain.weights.head is None
        assert name == "file" or plain.weights.native.packed_bytes < llm.weights.native.packed_bytes


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-5000])


def renamed(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def misshapen(name):
    def damage(path):
        tensors = gguf.GGUFReader(path, "r+").tensors
        sizes = next(one for one in tensors if one.name == f"{name}.weight").field.parts[3]
        sizes[:] = sizes[0] * 2, sizes[1] // 2

    return damage


def not_a_number(path):
    tensors = gguf.GGUFReader(path, "r+").tensors
    next(one for one in tensors if "eh_proj" in one.name).data[:] = np.nan


@pytest.mark.parametrize(
    ("apart", "damage", "warning"),
    [
        (True, cut_short, "without its draft head"),
        (True, tiny_heads.write_assistant, "does not run on a qwen35"),
        (True, renamed(b"blk.2.ffn_up", b"blk.2.ffn_no"), "without its draft head"),
        (True, renamed(b"nextn.hnorm", b"nextn.xnorm"), "lacks blk.2.nextn.hnorm"),
        (True, not_a_number, ""),
        (True, misshapen("blk.2.ffn_up"), "has wrong shape"),
        (False, not_a_number, ""),
        (False, misshapen("blk.2.ffn_up"), "has wrong shape"),
        (False, renamed(b"blk.2.ffn_up", b"blk.2.ffn_no"), "ffn_up.weight' not found"),
        (False, renamed(b"nextn.hnorm", b"nextn.xnorm"), "lacks blk.2.nextn.hnorm"),
        (False, renamed(b"nextn.eh_proj", b"nextn.xx_proj"), "wrong number of tensors"),
    ],
)
def test_a_broken_head_costs_only_speed(tmp_path, opened, caplog, apart, damage, warning):
    path = write_model(tmp_path / "tiny.gguf", "qwen35", head=not apart)
    with ll.LLM(path, threads=1, speculate=False) as llm:
        plain = llm.complete(noise(8), max_tokens=20)
    damage(tiny_heads.write_mtp(tmp_path / "mtp-tiny.gguf") if apart else path)
    assert opened(ll.LLM(path, threads=1)).complete(noise(8), max_tokens=20).tokens == plain.tokens
    assert warning in caplog.text


@pytest.mark.parametrize("speculate", ["auto", False])
def test_a_misshapen_head_is_left_out_of_a_copy_that_is_gone_after_the_load(
    tmp_path, monkeypatch, speculate
):
    path = write_model(tmp_path / "tiny.gguf", "qwen35", head=True)
    misshapen("blk.2.nextn.eh_proj")(path)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with ll.LLM(path, threads=1, speculate=speculate) as llm:
        assert (llm.model.info.path, list(folder.iterdir())) == (path, [])
        assert len(llm.complete(noise(8), max_tokens=5).tokens) == 5


def test_a_misshapen_layer_of_the_model_is_refused_with_no_copy(tmp_path, monkeypatch):
    misshapen("blk.1.ffn_up")(path := write_model(tmp_path / "tiny.gguf", "qwen35", head=True))
    monkeypatch.delattr("llamaloom.runtime.weights.copy_without_layers")
    with pytest.raises(ll.ModelError, match=r"blk\.1\.ffn_up\.weight' has wrong shape"):
        ll.LLM(path)


def test_a_head_that_fails_in_a_batch_costs_only_that_draft(headed, monkeypatch, caplog):
    monkeypatch.setattr(Throttle, "lengths", lambda _, chances, **__: [1] * len(chances))
    run, calls = Network._run, iter(range(1000))
    monkeypatch.setattr(Network, "_run", lambda *a: 1 / 0 if next(calls) % 4 == 2 else run(*a))
    drafted = headed("right").complete(noise(8), max_tokens=30)
    assert (
        drafted.tokens == headed("right", speculate=False).complete(noise(8), max_tokens=30).tokens
    )
    assert drafted.drafts.accepted > 5
    assert "Drafting failed" in caplog.text


@pytest.mark.parametrize(
    ("kind", "options", "fault"),
    [
        ("attention", {"layers": (0, 1, 2)}, "the model offers 0 to 1"),
        ("attention", {"width": 32}, "states of 32 numbers, not 64"),
        ("attention", {"tokens": [5, 260]}, "table of tokens is damaged"),
        ("window", {}, "does not run on a gemma3"),
    ],
)
def test_a_named_head_that_does_not_fit_is_refused(tiny_paths, tmp_path, kind, options, fault):
    with pytest.raises(ll.ModelError, match=fault):
        ll.LLM(tiny_paths[kind], draft=tiny_heads.write_eagle(tmp_path / "e.gguf", **options))


def test_an_mtp_file_may_be_named_but_is_no_model(files, headed, always):
    head = files["file"][0].with_name("mtp-tiny.gguf")
    assert headed("eagle on a hybrid", draft=head).complete([65], max_tokens=5).drafts.proposed
    with pytest.raises(ll.ModelError, match="is a draft head"):
        ll.LLM(head)
