"""The only module that imports `piper-tts`, which is under the GPL."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from piper import PiperConfig, PiperVoice, SynthesisConfig

from antiphon.engine.aside import Aside
from antiphon.engine.engine import Engine
from antiphon.engine.scope import Scope
from antiphon.loader.hub import download_file, explaining, read_json
from antiphon.loader.materials import Speaker
from antiphon.protocol.errors import InvalidRequest, LoadError
from antiphon.protocol.parts import Samples
from antiphon.text.languages import LANGUAGES

_REPOSITORY = "rhasspy/piper-voices"
_OTHER_VOICES_KEPT = 4
_MAX_PHONEMES = 256
_SHORT_INPUT = 128  # Ids, two a phoneme: about a first clause
_SENTENCE_PAUSE = 0.2  # Seconds
MOST_NOISE = 0.333  # With the 0.667 that voices often ask for, more of their words are misheard.
_VOLUME = 0.9  # Headroom for resampling

logging.getLogger("piper").setLevel(logging.ERROR)  # It warns of every phoneme that a voice lacks.

_Utterance = tuple[PiperVoice, list[str], SynthesisConfig]


def _languages(settings: dict[str, Any]) -> set[str]:
    """A voice's tag, code and English name. One trained at home names only eSpeak's voice."""
    tag = (settings.get("language", {}).get("code") or settings["espeak"]["voice"]).lower().replace("_", "-")
    code = tag.partition("-")[0]
    return {tag, code, settings.get("language", {}).get("name_english", LANGUAGES.get(code, code)).lower()}


def _merit(voice: dict[str, Any]) -> tuple[bool, bool, bool]:
    """A speaker's own voice is clearer than one of many, and `high` is slow on a CPU."""
    return voice.get("num_speakers", 1) == 1, voice.get("quality") == "medium", voice.get("quality") == "high"


class Catalogue:
    """Where each voice's files are. The default may also be a local `.onnx` file."""

    def __init__(self, default: str) -> None:
        self._local = Path(default).expanduser() if default.endswith(".onnx") else None
        self._remote: dict[str, str] = {}
        if self._local:
            default = self._local.stem
            if not (self._local.is_file() and Path(f"{self._local}.json").is_file()):
                raise LoadError(f"A local voice needs both {self._local} and {self._local}.json.")
            with explaining(f"The voice {default} could not be loaded"):
                languages = {default: _languages(read_json(Path(f"{self._local}.json")))}
        else:
            with explaining("The list of Piper voices could not be downloaded"):
                listing = read_json(download_file(_REPOSITORY, "voices.json"))
            self._remote = {
                name: file
                for name, voice in listing.items()
                for file in voice["files"]
                if file.endswith(".onnx")
            }
            if default not in self._remote:
                raise LoadError(f"{default} is not a Piper voice: see https://huggingface.co/{_REPOSITORY}.")
            ranked = sorted(self._remote, key=lambda name: _merit(listing[name]), reverse=True)
            languages = {name: _languages(listing[name]) for name in (default, *ranked)}
        self.names = (default, *sorted(languages.keys() - {default}))
        self.by_language = {each: name for name in reversed(languages) for each in languages[name]}

    def files(self, name: str) -> tuple[Path, Path]:
        if self._local:
            return self._local, Path(f"{self._local}.json")
        settings = download_file(_REPOSITORY, f"{self._remote[name]}.json")
        return download_file(_REPOSITORY, self._remote[name]), settings


def _in_breaths(phonemes: list[str]) -> Iterator[list[str]]:
    """A few digits can be a minute of speech, and time and memory grow faster than the input."""
    while len(phonemes) > _MAX_PHONEMES:
        cut = max(
            (index for index in range(1, _MAX_PHONEMES) if phonemes[index] == " "), default=_MAX_PHONEMES
        )
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if phonemes:
        yield phonemes


def _synthesize(utterance: _Utterance) -> Samples:
    voice, phonemes, settings = utterance
    samples = np.asarray(
        voice.phoneme_ids_to_audio(voice.phonemes_to_ids(phonemes), settings), dtype=np.float32
    )
    # The network stops with the last sound, so sentences would otherwise run into each other.
    pause = _SENTENCE_PAUSE if phonemes[-1] in ".!?" else 0
    return np.pad(
        samples * (_VOLUME / max(np.abs(samples).max(), 0.01)), (0, int(pause * voice.config.sample_rate))
    )


def _synthesize_each(utterances: list[_Utterance]) -> list[Samples]:
    return [_synthesize(each) for each in utterances]


class _Session(onnxruntime.InferenceSession):
    """Keeps a short clause's memory, which saves a fifth of the next one's time, and frees a long one's."""

    def run(self, names: Any, inputs: dict[str, Any]) -> Any:
        options = onnxruntime.RunOptions()
        if self.get_session_options().enable_cpu_mem_arena and inputs["input"].size > _SHORT_INPUT:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return super().run(names, inputs, options)


class PiperVoices:
    def __init__(self, catalogue: Catalogue, engine: Engine, threads: int) -> None:
        self.names = catalogue.names
        self._catalogue = catalogue
        # On a CPU it takes turns with the decoder, since each wants all the cores.
        self._is_aside = torch.cuda.is_initialized()
        self._threads = max(1, threads - self._is_aside)
        logging.getLogger(__name__).info("Loading the voice %s", self.names[0])
        self._default = self._load(self.names[0])
        self._load_other = lru_cache(_OTHER_VOICES_KEPT)(self._load)
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._synthesize: Callable[[Scope, _Utterance], Awaitable[Samples]]
        if self._is_aside:
            self._synthesize = Aside(_synthesize, "voice")
        else:
            self._synthesize = engine.add_network(_synthesize_each, name="voice")

    def _load(self, name: str) -> PiperVoice:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # The kernels need the cores next.
        options.enable_cpu_mem_arena = name == self.names[0]
        with explaining(f"The voice {name} could not be loaded"):
            network, settings = self._catalogue.files(name)
            session = _Session(str(network), options, providers=["CPUExecutionProvider"])
            voice = PiperVoice(session, PiperConfig.from_dict(read_json(settings)))
            voice.phonemize("a")  # Some languages need packages that may be missing.
        return voice

    async def speaker(self, scope: Scope, name: str, repeatable: bool) -> Speaker:
        voice = self._default
        if name != self.names[0]:
            try:
                async with self._loading[name]:
                    voice = await asyncio.to_thread(self._load_other, name)
            except LoadError as error:
                raise InvalidRequest(error.message, "voice") from error
        # The graph draws its own noise and takes no seed, so the only way to repeat it is to have none.
        settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
        if not repeatable:
            settings = SynthesisConfig(noise_scale=min(voice.config.noise_scale, MOST_NOISE))

        async def speak(clause: str) -> AsyncIterator[tuple[Samples, int]]:
            rate = voice.config.sample_rate
            sentences = (
                await asyncio.to_thread(voice.phonemize, clause)
                if self._is_aside
                else voice.phonemize(clause)
            )
            breaths = [phonemes for each in sentences for phonemes in _in_breaths(each)]
            for phonemes in breaths:
                yield await self._synthesize(scope, (voice, phonemes, settings)), rate
            if not breaths:
                yield np.zeros(int(_SENTENCE_PAUSE * rate), np.float32), rate

        return speak
