"""Every name that a model family outside this package may import, as docs/adding-a-model.md describes."""

from antiphon.engine.engine import Engine
from antiphon.engine.kv import Context, Kv
from antiphon.engine.scope import Scope
from antiphon.engine.span import Embeds, Mask, Span, content_hash
from antiphon.engine.stream import Sink
from antiphon.executor.stages import Stage
from antiphon.generation.answer import Narrator, answer
from antiphon.generation.language_model import LanguageModel, decoder_footprint
from antiphon.generation.loop import Prompt
from antiphon.generation.whole import answerable, rehearse
from antiphon.loader.configs import plain_config
from antiphon.loader.hub import Source
from antiphon.loader.materials import Footprint, Materials
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.llama import load_decoder
from antiphon.protocol.config import EngineConfig, ModelInfo, Sight
from antiphon.protocol.errors import InvalidRequest, LoadError
from antiphon.protocol.events import AudioDelta, Event, Finished, Segment, Started, TextDelta
from antiphon.protocol.parts import Audio, Picture, Video
from antiphon.protocol.requests import ChatRequest, CompletionRequest, Request, TranscriptionRequest

__all__ = [
    "Audio",
    "AudioDelta",
    "ChatRequest",
    "Checkpoint",
    "CompletionRequest",
    "Context",
    "Embeds",
    "Engine",
    "EngineConfig",
    "Event",
    "Finished",
    "Footprint",
    "InvalidRequest",
    "Kv",
    "LanguageModel",
    "LoadError",
    "Mask",
    "Materials",
    "ModelInfo",
    "Narrator",
    "Picture",
    "Prompt",
    "Request",
    "Scope",
    "Segment",
    "Sight",
    "Sink",
    "Source",
    "Span",
    "Stage",
    "Started",
    "TextDelta",
    "TranscriptionRequest",
    "Video",
    "answer",
    "answerable",
    "content_hash",
    "decoder_footprint",
    "load_decoder",
    "plain_config",
    "rehearse",
]
