"""`serve --config`, `serve --ollama` and `llamaloom ps`."""

import json
import os

import pytest
from click.testing import CliRunner

import llamaloom as ll
from llamaloom.cli.main import cli
from llamaloom.server import Limits, standalone
from llamaloom.server.models.catalog import Catalog
from llamaloom.server.models.config import read_config
from tests.server.conftest import HELLO, KEY
from tests.support.ollama_store import store
from tests.support.server_process import ServerProcess
from tests.support.tiny_models import write_adapter

CONFIG = """
[models.plain]
source = '{llm}'

[models."pirate-1.5"]
source = '{llm}'
system = "Arr."
reasoning = 3
sampling = {{ temperature = 1.5, seed = 7, top_k = 0 }}

[models.short]
source = '{llm}'
options.context_size = 256

[models.vectors]
source = '{embedder}'
options.max_length = 16
"""
SYSTEM = [{"role": "system", "content": "Arr."}]
SAMPLING = {"temperature": 1.5, "seed": 7, "top_k": 0}


@pytest.fixture(scope="module")
def configured(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    relative = {name: os.path.relpath(path, folder) for name, path in files.items()}
    (folder / "models.toml").write_text(CONFIG.format(**relative), "utf-8-sig")
    store(folder, "mate/1b", model=files["llm"], system="Arr.", params={**SAMPLING, "num_gpu": 1})
    store(folder, "mate/latest", model=files["llm"])
    store(folder, "broken/latest", model="no GGUF")
    flags = ["--config", folder / "models.toml", "-m", "plain", "--ollama", "--context-size", 1024]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(folder))
        with ServerProcess(*flags, key=KEY) as server:
            yield server


def message(server, model, messages=HELLO, **fields):
    body = {"model": model, "messages": messages, "max_tokens": 12, "stream": False, **fields}
    return server.http.post("/api/chat", json=body).json()["message"]


def test_each_name_is_listed_with_its_own_options(configured):
    cards = configured.http.get("/v1/models").json()["data"]
    lengths = {card["id"]: card["max_model_len"] for card in cards if card["kind"] == "generator"}
    assert lengths.pop("short") == 256
    assert lengths == dict.fromkeys(("plain", "pirate-1.5", "mate:1b", "mate:latest"), 1024)
    assert "broken:latest is left out" in configured.log
    long = {"model": "vectors", "input": "a " * 50}
    assert configured.http.post("/api/embed", json=long).json()["prompt_eval_count"] == 16


def test_presets_hold_on_every_route(configured):
    http, asked = configured.http, {"model": "pirate-1.5", "max_tokens": 12}
    wanted = message(
        configured, "plain", SYSTEM + HELLO, think=True, reasoning_budget=3, **SAMPLING
    )
    assert wanted["thinking"] and wanted["content"]
    assert message(configured, "pirate-1.5") == wanted
    chat = http.post("/v1/chat/completions", json={**asked, "messages": HELLO}).json()
    assert chat["choices"][0]["message"]["content"] == wanted["content"]
    response = {"model": "pirate-1.5", "input": HELLO, "max_output_tokens": 12}
    output = http.post("/v1/responses", json=response).json()["output"]
    assert output[-1]["content"][0]["text"] == wanted["content"]

    # Anthropic's clients get reasoning only if they ask for it.
    unreasoned = message(configured, "plain", SYSTEM + HELLO, **SAMPLING)
    answer = http.post("/v1/messages", json={**asked, "messages": HELLO}).json()
    assert answer["content"][0]["text"] == unreasoned["content"]
    counted = http.post("/v1/messages/count_tokens", json={**asked, "messages": HELLO}).json()
    assert counted["input_tokens"] == len("BSsystem\nArr.E\nSuser\nHelloE\nSassistant\n")
    assert message(configured, "ollama:mate:1b") == unreasoned


def test_a_request_wins_over_the_presets(configured):
    own = [{"role": "system", "content": "Ahoy."}, *HELLO]
    given = {"think": False, "options": {"temperature": 0}}
    assert message(configured, "pirate-1.5", own, **given) == message(
        configured, "plain", own, **given
    )


def test_ps_shows_what_is_loaded_and_that_names_share_an_engine(configured):
    configured.http.post("/api/chat", json={"model": "short", "keep_alive": "10m30s"})
    flags = ["ps", "--port", str(configured.port), "--api-key", KEY]
    lines = [" ".join(line.split()) for line in CliRunner().invoke(cli, flags).output.splitlines()]
    rows = {line.split()[0]: line for line in lines}
    assert rows["NAME"] == "NAME KIND MEMORY CONTEXT REQUESTS UNLOADS"
    assert rows["pirate-1.5"] == "pirate-1.5 generator that of plain 1,024 0 never"
    assert rows["short"].endswith("B 256 0 in 10 minutes")
    assert (
        json.loads(CliRunner().invoke(cli, [*flags, "--json"]).output)[0]["name"] == "plain:latest"
    )
    assert "--api-key" in str(CliRunner().invoke(cli, [*flags[:-1], "wrong"]).exception)


def test_relative_paths_start_from_the_files_folder(tmp_path):
    adapter = write_adapter(tmp_path / "a.gguf")
    options = "{ lora = { 'a.gguf' = 0.5 }, cache_dir = 'new', draft = 'org/small' }"
    (tmp_path / "m.toml").write_text(f"[models.a]\nsource = 'org/repo'\noptions = {options}")
    wanted = {"lora": {adapter: 0.5}, "cache_dir": str(tmp_path / "new"), "draft": "org/small"}
    assert read_config(tmp_path / "m.toml")["a"].options == wanted


def test_ps_says_that_no_server_answers():
    with standalone.listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    error = CliRunner().invoke(cli, ["ps", "--port", str(port)]).exception
    assert isinstance(error, ll.InputError)
    assert str(error).startswith(f"No llamaloom server answers at http://127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("sytem = 'a'", r"line 7, models.b.sytem: There is no key 'sytem'. Did you mean system\?"),
        ("temperature = 1", "line 7, .* Write sampling.temperature instead"),
        ("[models.b.options]\n\n'contxt_size' = 1", r"line 9, .* Did you mean context_size\?"),
        ("sampling = { top_k = 1, temp = 1 }", "line 7, models.b.sampling.temp: There is no key"),
        ("system = '''\ntop_k = 1'''\nsampling.top_k = 'x'", "line 9, models.b.sampling.top_k: "),
        ("sampling.stop = [1]", "line 7, .* stop must be"),
        ("sampling = 1", "line 7, .* must be a table"),
        ("options.sequences = 0", "line 7, models.b.options.sequences: sequences must be"),
        ("options.pooling = 'mean'", "line 7, .* no key 'pooling'"),
        ("options.lora = 'absent.gguf'", "line 7, models.b.options.lora: .*absent.gguf"),
        ("options.cache_dir = 1", "line 7, models.b.options.cache_dir: "),
        ("reasoning = 'lots'", "line 7, .* reasoning must be"),
        ("system = 1", "line 7, .* system must be text"),
        ("[model.c]", r"line 7, model: .* Did you mean models\?"),
        ("[models.c]", "line 7, models.c: It has no source"),
        ("[models.llama3.2]", "line 7, .* in quotes"),
        ("[models.c]\nsource = './absent.gguf'", "line 8, models.c.source: .* does not exist"),
        ("[models.c]\nsource = '{embedder}'\nsystem = 'a'", "line 9, .* takes no system"),
        ("system = ", "is not TOML.*line 7"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_mistake_is_refused_by_name_and_line(files, tmp_path, text, error, newline):
    start = "[models.a]\nsource = '{llm}'\nsampling.top_k = 1\n# sytem = 1\n"
    start += "[models.b]\nsource = '{llm}'\n"
    text = (start + text + "\n").replace("{llm}", str(files["llm"]))
    path = tmp_path / "models.toml"
    path.write_text(text.replace("{embedder}", str(files["embedder"])), newline=newline)
    with pytest.raises(ll.Error, match=f"models.toml,? {error}"):
        for entry in read_config(path).values():
            Catalog([], {}, Limits()).add_configured(entry)
