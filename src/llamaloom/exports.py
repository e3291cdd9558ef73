"""The names of the package `llamaloom`."""

from llamaloom.api.conversation.conversation import AsyncConversation, Conversation
from llamaloom.api.drivers.streams import AsyncStream, Stream
from llamaloom.api.encoders.embedder import AsyncEmbedder, Embedder
from llamaloom.api.encoders.reranker import AsyncReranker, Ranked, Reranker
from llamaloom.api.llm.llm import LLM, AsyncLLM
from llamaloom.api.llm.mapping import Request
from llamaloom.api.llm.scoring import Score
from llamaloom.api.model import AsyncModel, Model, SpecialTokens
from llamaloom.api.results import Result, Usage
from llamaloom.api.sequence.context import AsyncContext, Context
from llamaloom.api.sequence.predictions import Output, Prediction
from llamaloom.api.sequence.sequence import AsyncSequence, Sequence
from llamaloom.api.sequence.token_streams import AsyncTokenStream, Token, TokenStream
from llamaloom.chat.overflow import drop_oldest
from llamaloom.encoder.engine import EncoderStats
from llamaloom.engine.cpu.threads import set_thread_limit
from llamaloom.engine.kv.checkpoints import Checkpoints
from llamaloom.engine.kv.shift import Shift
from llamaloom.engine.sampling.penalties import Dry
from llamaloom.engine.sampling.sampler import Xtc
from llamaloom.engine.scheduling.policies import Demand
from llamaloom.engine.speculation.predictor import Predictor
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
from llamaloom.events import (
    Event,
    ReasoningEvent,
    ShiftEvent,
    TextEvent,
    TokenLogprob,
    ToolCall,
    ToolCallEvent,
    ToolResultEvent,
)
from llamaloom.grammar import Grammar, GrammarState
from llamaloom.models.progress import Progress
from llamaloom.runtime.adapters import Adapter
from llamaloom.runtime.weights import ModelInfo
from llamaloom.stats import DraftStats, Meter, Stats, Timings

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
