"""A real server on a loopback port, whose tiny model is told what to say."""

from __future__ import annotations

import threading
import time

import uvicorn

import llamaloom as ll
from llamaloom.server import Limits, create_app, standalone
from tests.api.conversation.scripts import Script


class _Told(ll.AsyncLLM):
    script = None

    def chat(self, messages, **options):
        return super().chat(messages, logits_processor=self.script, **options)

    def stream_chat(self, messages, **options):
        return super().stream_chat(messages, logits_processor=self.script, **options)


class ScriptedServer:
    """It runs in a thread. Only the logits are scripted: grammars and the cache do their work."""

    def __init__(self, model, key):
        self.llm = _Told(model, threads=1, context_size=8192, sequences=2, speculate=False)
        app = create_app(self.llm, api_key=key, limits=Limits(max_stored_bytes=200_000))
        self._listener = standalone.listen("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))

    def say(self, *replies):
        """Have the next replies be these. The script's `prompts` has what the model was shown."""
        self.llm.script = Script(*replies) if replies else None
        return self.llm.script

    def __enter__(self):
        self._thread.start()
        while not self._server.started:
            assert self._thread.is_alive()
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()
