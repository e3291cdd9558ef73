"""Run language models in-process on llama.cpp."""

from llamaloom.api.adapters import Adapter
from llamaloom.api.context import AsyncContext, Context
from llamaloom.api.conversation import AsyncConversation, Conversation
from llamaloom.api.embedder import AsyncEmbedder, Embedder
from llamaloom.api.llm import LLM, AsyncLLM
from llamaloom.api.mapping import Request
from llamaloom.api.model import AsyncModel, Model, ModelInfo, SpecialTokens
from llamaloom.api.predictions import Output, Prediction
from llamaloom.api.reranker import AsyncReranker, Ranked, Reranker
from llamaloom.api.results import Result, Usage
from llamaloom.api.scoring import Score
from llamaloom.api.sequence import AsyncSequence, Sequence
from llamaloom.api.streams import AsyncStream, Stream
from llamaloom.api.token_streams import AsyncTokenStream, Token, TokenStream
from llamaloom.chat.overflow import drop_oldest
from llamaloom.core.checkpoints import Checkpoints
from llamaloom.core.events import (
    Event,
    ReasoningEvent,
    ShiftEvent,
    TextEvent,
    TokenLogprob,
    ToolCall,
    ToolCallEvent,
    ToolResultEvent,
)
from llamaloom.core.penalties import Dry
from llamaloom.core.sampling import Xtc
from llamaloom.core.scheduler import Demand
from llamaloom.core.shift import Shift
from llamaloom.core.stats import DraftStats, Meter, Stats, Timings
from llamaloom.engine.drafters import Predictor
from llamaloom.engine.encoding import EncoderStats
from llamaloom.engine.threads import set_thread_limit
from llamaloom.errors import (
    ClosedError,
    ContextOverflowError,
    Error,
    GrammarError,
    IncompleteError,
    InputError,
    InsufficientMemoryError,
    ModelError,
    OverloadedError,
    RequestTimeoutError,
    StateError,
)
from llamaloom.grammar import Grammar, GrammarState
from llamaloom.models.progress import Progress

__all__ = [
    "LLM",
    "Adapter",
    "AsyncContext",
    "AsyncConversation",
    "AsyncEmbedder",
    "AsyncLLM",
    "AsyncModel",
    "AsyncReranker",
    "AsyncSequence",
    "AsyncStream",
    "AsyncTokenStream",
    "Checkpoints",
    "ClosedError",
    "Context",
    "ContextOverflowError",
    "Conversation",
    "Demand",
    "DraftStats",
    "Dry",
    "Embedder",
    "EncoderStats",
    "Error",
    "Event",
    "Grammar",
    "GrammarError",
    "GrammarState",
    "IncompleteError",
    "InputError",
    "InsufficientMemoryError",
    "Meter",
    "Model",
    "ModelError",
    "ModelInfo",
    "Output",
    "OverloadedError",
    "Prediction",
    "Predictor",
    "Progress",
    "Ranked",
    "ReasoningEvent",
    "Request",
    "RequestTimeoutError",
    "Reranker",
    "Result",
    "Score",
    "Sequence",
    "Shift",
    "ShiftEvent",
    "SpecialTokens",
    "StateError",
    "Stats",
    "Stream",
    "TextEvent",
    "Timings",
    "Token",
    "TokenLogprob",
    "TokenStream",
    "ToolCall",
    "ToolCallEvent",
    "ToolResultEvent",
    "Usage",
    "Xtc",
    "drop_oldest",
    "set_thread_limit",
]
