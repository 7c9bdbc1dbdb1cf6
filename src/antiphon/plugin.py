"""Every name that a model family may import, as docs/adding-a-model.md describes."""

from antiphon.engine.aside import Aside
from antiphon.engine.batch import Output
from antiphon.engine.encodings import Encodings
from antiphon.engine.engine import Engine
from antiphon.engine.kv import Context, Kv
from antiphon.engine.sampler import Logits, Sampler, choose_on_device, choose_on_host, log_softmax
from antiphon.engine.scheduler import STALLED_SECONDS, Scheduler
from antiphon.engine.scope import Scope
from antiphon.engine.span import Embeds, Mask, Position, Span, content_hash, shifted
from antiphon.engine.stream import Sink
from antiphon.executor.stages import Stage, given
from antiphon.generation.chat_format import template_arguments
from antiphon.generation.language_model import LanguageModel, Narrator, answer, answerable
from antiphon.generation.loop import Generation, Prompt, fit, next_logits, talker_params
from antiphon.generation.parsers.markup import Turn
from antiphon.generation.prompted_asr import transcribe_by_prompt
from antiphon.generation.warm_up import Discard, rehearse, rehearse_steps
from antiphon.heap import trim
from antiphon.loader.configs import plain_config
from antiphon.loader.dummy import RandomTensors, shapes_of
from antiphon.loader.family import Family
from antiphon.loader.footprint import Footprint, decoder_footprint
from antiphon.loader.hardware import choose_backend, on_all_cores
from antiphon.loader.hub import Source, explaining, read_json
from antiphon.loader.materials import Materials
from antiphon.media.pauses import middle_pause
from antiphon.media.voice_activity import FRAME as VAD_FRAME
from antiphon.media.voice_activity import VoiceActivity
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.llama import load_decoder
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import MAX_PICTURES, Drawing
from antiphon.protocol.duplex import DuplexRequest, Reaction, Unit, Window
from antiphon.protocol.errors import InvalidRequest, LimitExceeded, LoadError
from antiphon.protocol.events import (
    AudioDelta,
    Drawn,
    Event,
    Finished,
    Progress,
    Segment,
    Started,
    TextDelta,
    Word,
)
from antiphon.protocol.info import ModelInfo, Option, Sight, Voices
from antiphon.protocol.limits import VOICE_SECONDS
from antiphon.protocol.parts import (
    INPUT_RATE,
    OUTPUT_RATE,
    Audio,
    Media,
    Message,
    Part,
    Picture,
    Pixels,
    Samples,
    Video,
)
from antiphon.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    DrawRequest,
    Request,
    SpeechRequest,
    TranscriptionRequest,
)
from antiphon.protocol.sampling import SamplingParams
from antiphon.tasks import Converse, Draw, Generate, Model, Speak, Transcribe, TranscribeLive, WarmsUp
from antiphon.text.languages import LANGUAGES, language_codes
from antiphon.text.passages import passages
from antiphon.text.tokenizer import Tokenizer

__all__ = [
    "INPUT_RATE",
    "LANGUAGES",
    "MAX_PICTURES",
    "OUTPUT_RATE",
    "STALLED_SECONDS",
    "VAD_FRAME",
    "VOICE_SECONDS",
    "Aside",
    "Audio",
    "AudioDelta",
    "ChatRequest",
    "Checkpoint",
    "CompletionRequest",
    "Context",
    "Converse",
    "Discard",
    "Draw",
    "DrawRequest",
    "Drawing",
    "Drawn",
    "DuplexRequest",
    "Embeds",
    "Encodings",
    "Engine",
    "EngineConfig",
    "Event",
    "Family",
    "Finished",
    "Footprint",
    "Generate",
    "Generation",
    "InvalidRequest",
    "Kv",
    "LanguageModel",
    "LimitExceeded",
    "LoadError",
    "Logits",
    "Mask",
    "Materials",
    "Media",
    "Message",
    "Model",
    "ModelInfo",
    "Narrator",
    "Option",
    "Output",
    "Part",
    "Picture",
    "Pixels",
    "Position",
    "Progress",
    "Prompt",
    "RandomTensors",
    "Reaction",
    "Request",
    "Sampler",
    "Samples",
    "SamplingParams",
    "Scheduler",
    "Scope",
    "Segment",
    "Sight",
    "Sink",
    "Source",
    "Span",
    "Speak",
    "SpeechRequest",
    "Stage",
    "Started",
    "TextDelta",
    "Tokenizer",
    "Transcribe",
    "TranscribeLive",
    "TranscriptionRequest",
    "Turn",
    "Unit",
    "Video",
    "VoiceActivity",
    "Voices",
    "WarmsUp",
    "Window",
    "Word",
    "answer",
    "answerable",
    "choose_backend",
    "choose_on_device",
    "choose_on_host",
    "content_hash",
    "decoder_footprint",
    "explaining",
    "fit",
    "given",
    "language_codes",
    "load_decoder",
    "log_softmax",
    "middle_pause",
    "next_logits",
    "on_all_cores",
    "passages",
    "plain_config",
    "read_json",
    "rehearse",
    "rehearse_steps",
    "shapes_of",
    "shifted",
    "talker_params",
    "template_arguments",
    "transcribe_by_prompt",
    "trim",
]
