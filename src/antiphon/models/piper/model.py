"""The only module that imports `piper-tts`, which is under the GPL."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime
import torch
from piper import PiperConfig, PiperVoice, SynthesisConfig

from antiphon.models.piper.catalogue import Catalogue
from antiphon.plugin import (
    Aside,
    AudioDelta,
    Event,
    Footprint,
    InvalidRequest,
    LoadError,
    Materials,
    Samples,
    Scope,
    Sink,
    SpeechRequest,
    Voices,
    explaining,
    read_json,
)

WEIGHTS = None  # Each voice is fetched when it is first asked for.
configuration = Catalogue

_OTHER_VOICES_KEPT = 4
_MAX_PHONEMES = 256
_SHORT_INPUT = 128  # Ids, two a phoneme: about a first clause
_SENTENCE_PAUSE = 0.2  # Seconds
MOST_NOISE = 0.333  # With the 0.667 that voices often ask for, more of their words are misheard.
_VOLUME = 0.9  # Headroom for resampling

logging.getLogger("piper").setLevel(logging.ERROR)  # It warns of every phoneme that a voice lacks.

_Utterance = tuple[PiperVoice, list[str], SynthesisConfig]


def voices(config: Catalogue) -> Voices:
    return config.voices


def footprint(config: Catalogue) -> Footprint:
    return Footprint()  # A voice fits in what sizing always keeps free.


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


class Piper:
    def __init__(self, materials: Materials) -> None:
        self._catalogue: Catalogue = materials.config
        self._default_name = str(materials.flags.tts_voice)
        # On a CPU it takes turns with the decoder, since each wants all the cores.
        self._is_aside = torch.cuda.is_initialized()
        self._threads = max(1, torch.get_num_threads() - self._is_aside)
        logging.getLogger(__name__).info("Loading the voice %s", self._default_name)
        self._default = self._load(self._default_name)
        self._load_other = lru_cache(_OTHER_VOICES_KEPT)(self._load)
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._synthesize: Callable[[Scope, _Utterance], Awaitable[Samples]]
        if self._is_aside:
            self._synthesize = Aside(_synthesize, "voice")
        else:
            self._synthesize = materials.engine.add_network(_synthesize_each, name="voice")

    def _load(self, name: str) -> PiperVoice:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The kernels need the cores.
        options.enable_cpu_mem_arena = name == self._default_name
        with explaining(f"The voice {name} could not be loaded"):
            network, settings = self._catalogue.files(name)
            session = _Session(str(network), options, providers=["CPUExecutionProvider"])
            voice = PiperVoice(session, PiperConfig.from_dict(read_json(settings)))
            voice.phonemize("a")  # Some languages need packages that may be missing.
        return voice

    async def _voice(self, name: str) -> PiperVoice:
        if name == self._default_name:
            return self._default
        try:
            async with self._loading[name]:
                return await asyncio.to_thread(self._load_other, name)
        except LoadError as error:
            raise InvalidRequest(error.message, "voice") from error

    async def speak(
        self, scope: Scope, request: SpeechRequest, clauses: AsyncIterator[str], out: Sink[Event]
    ) -> None:
        voice = await self._voice(request.voice)
        # The graph draws its own noise and takes no seed, so the only way to repeat it is to have none.
        settings, rate = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0), voice.config.sample_rate
        if request.seed is None:
            settings = SynthesisConfig(noise_scale=min(voice.config.noise_scale, MOST_NOISE))
        async for clause in clauses:
            sentences = (
                await asyncio.to_thread(voice.phonemize, clause)
                if self._is_aside
                else voice.phonemize(clause)
            )
            breaths = [phonemes for each in sentences for phonemes in _in_breaths(each)]
            for count, phonemes in enumerate(breaths, 1):
                samples = await self._synthesize(scope, (voice, phonemes, settings))
                await out.send(AudioDelta(0, samples, rate, clause if count == len(breaths) else ""))
            if not breaths:
                await out.send(AudioDelta(0, np.zeros(int(_SENTENCE_PAUSE * rate), np.float32), rate, clause))


load = Piper
