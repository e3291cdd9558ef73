"""An `LLM` on a GGUF repository, and its projector."""

import llamaloom as ll
from tests.support.tiny_vision import picture, write_pair


def test_the_first_image_fetches_the_projector(hub, tmp_path):
    folder = write_pair(tmp_path / "pair", "m-rope").parent
    hub.repos["o/r"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    seen = []
    with ll.LLM("o/r", threads=1, on_progress=seen.append) as llm:
        llm.chat("Hi", max_tokens=1)
        assert not hub.transfers("mmproj-tiny.gguf")
        seen.clear()
        for seed in range(2):
            llm.chat([picture(seed), "Hi"], max_tokens=1)
    assert len(hub.transfers("mmproj-tiny.gguf")) == 1
    assert (seen[-1].stage, seen[-1].done) == (
        "download",
        len(hub.repos["o/r"]["mmproj-tiny.gguf"]),
    )
