"""The cascade that is served when no model is named."""

from dataclasses import replace
from pathlib import Path

from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError

NAME = "antiphon"
PARTS = {
    "asr_model": "openai/whisper-base",
    "vision_model": "HuggingFaceTB/SmolVLM-500M-Instruct",
    "tts_model": "rhasspy/piper-voices",
}
# A model this small wanders at OpenAI's temperature of 1, and a loop should not talk for 8,000 tokens.
SAMPLING, MAX_TOKENS = {"temperature": 0.2}, 1024


def with_voice_settled(config: EngineConfig) -> EngineConfig:
    """`--tts-voice` may stand alone: as `none`, or as a file, which is a model of one voice."""
    voice = config.tts_voice
    is_file = voice and voice.endswith(".onnx") and not config.tts_model
    if voice and is_file and not Path(voice).expanduser().is_file():
        raise LoadError(f"A local voice needs both {voice} and {voice}.json.")
    return replace(config, tts_model=voice, tts_voice=None) if is_file or voice == "none" else config
