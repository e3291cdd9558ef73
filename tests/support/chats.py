"""A `ChatFormat` that takes a chat's keywords, and builds its grammars in place."""

from llamaloom.chat import format
from llamaloom.grammar.builds import prepare_here
from llamaloom.grammar.request import schema_of


class ChatFormat(format.ChatFormat):
    def prepare(self, messages, *, answer=None, salt="", **keywords):
        return prepare_here(super().prepare(messages, format.ChatConfig(**keywords), answer, salt))

    def tokenize(self, messages, *, answer=None, salt="", **keywords):
        return self.prompt(messages, format.ChatConfig(**keywords), schema_of(answer), salt).tokens

    def render(self, messages, **keywords):
        return self.prompt(messages, format.ChatConfig(**keywords)).text
