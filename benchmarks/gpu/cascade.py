"""The cascade's families at their published sizes. Their tokenizers are made here, so they need no data."""

import json
import statistics
import time
import uuid
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from antiphon.loader.hub import Source
from antiphon.media.voice_activity import FRAME, VoiceActivity
from antiphon.models import defaults
from antiphon.protocol.errors import LoadError
from antiphon.protocol.parts import Message, Part, Picture, Samples
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.tasks import Model
from benchmarks.gpu.driver import Reply, ask
from benchmarks.gpu.full_size import check_sound, recording, refusing_nan, serving
from benchmarks.gpu.networks import NETWORKS, Network
from benchmarks.gpu.trial import Lacking, Trial
from benchmarks.peers.omni import QUESTION
from tests.tiny import byte_tokenizer

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
_MARKS = ["<image>", "<fake_token_around_image>", "<global-img>"]
[_LETTER] = byte_tokenizer().encode("a")


def _network(trial: Trial, name: str) -> Network:
    [network] = (each for each in NETWORKS if str(each) == name)
    return trial.sized(network, network.shrunk())


def _layers(trial: Trial, name: str, depth: int) -> dict[str, int]:
    network = _network(trial, name)
    sizes = {"hidden_size": network.width, "intermediate_size": network.inner}
    return sizes | {"num_hidden_layers": trial.sized(depth, 1), "num_attention_heads": network.heads.queries}


def _llama(trial: Trial, name: str, vocabulary: int) -> dict[str, Any]:
    sizes = {
        "num_key_value_heads": _network(trial, name).heads.keys,
        "vocab_size": trial.sized(vocabulary, 300),
    }
    sizes |= {"max_position_embeddings": 8192, "pad_token_id": 0}
    return _layers(trial, name, 32) | sizes | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def _save(folder: Path, **files: dict[str, Any]) -> str:
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return str(folder)


def _smolvlm(trial: Trial) -> str:
    vision = _layers(trial, "smolvlm sight", 12) | {"image_size": trial.sized(512, 64), "patch_size": 16}
    config = {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"]}
    config |= {"text_config": _llama(trial, "smolvlm decoder", 49_280), "vision_config": vision}
    config |= {"scale_factor": 4, "image_token_id": len(byte_tokenizer()), "pad_token_id": 0}
    return _save(trial.scratch / "smolvlm", config=config)


def _whisper(trial: Trial) -> str:
    """It may write only its end, since random weights would go on to the last position and then try again."""
    network, vocabulary, end = _network(trial, "whisper encoder"), trial.sized(51_865, 1600), 2
    half = {"layers": trial.sized(6, 1), "attention_heads": network.heads.queries, "ffn_dim": network.inner}
    config = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    config |= {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
    config |= {"d_model": network.width, "vocab_size": vocabulary, "pad_token_id": 0}
    controls = {"decoder_start_token_id": 3, "eos_token_id": end, "no_timestamps_token_id": vocabulary - 1502}
    controls["suppress_tokens"] = [*range(end)]
    return _save(trial.scratch / "whisper", config=config, generation_config=controls)


async def _answer(model: Model, tokens: int, *parts: Part, voice: str | None = None) -> tuple[Reply, float]:
    """The reply, and the milliseconds that it took."""
    sampling = SamplingParams(max_tokens=tokens, min_tokens=tokens, logit_bias={_LETTER: 100}, logprobs=0)
    messages, start = (Message("user", parts),), time.perf_counter()
    request = ChatRequest(messages=messages, sampling=sampling, voice=voice, cache_salt=uuid.uuid4().hex)
    reply = await ask(model, request)
    if len(reply.tokens) != tokens or not np.isfinite(reply.logprobs).all():
        raise RuntimeError(f"{tokens} tokens were asked for, and their logprobs are {reply.logprobs}.")
    return reply, 1000 * (time.perf_counter() - start)


async def _time_step(trial: Trial, model: Model, name: str, *parts: Part) -> None:
    steps = trial.sized(100, 2)
    (_, short), (_, long) = [await _answer(model, tokens, *parts) for tokens in (1, 1 + steps)]
    trial.figure(f"{name}, each later token", (long - short) / steps, "ms")


async def _time_question(trial: Trial, model: Model, name: str, *parts: Part) -> None:
    first, *later = [(await _answer(model, 1, *parts))[1] for _ in range(trial.sized(4, 2))]
    trial.figure(f"{name}, first token", statistics.median(later), "ms")
    trial.figure(f"{name}, first token after a start", first, "ms")  # Slow if anything is left to compile
    with refusing_nan(trial, name):
        await _answer(model, 3, *parts)
    await _time_step(trial, model, name, *parts)


def _all_speech(_: VoiceActivity, samples: Samples) -> Samples:
    return np.ones(-(-len(samples) // FRAME), np.float32)


async def time_answers(trial: Trial) -> None:
    reader = _save(trial.scratch / "llm", config=_llama(trial, "llm of 8B", 128_256))
    parts = {"text_model": reader, "vision_model": _smolvlm(trial), "asr_model": _whisper(trial)}
    picture = Picture(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8))
    questions = {
        "A typed question to Llama 8B": (QUESTION,),
        "A picture to SmolVLM": (picture, QUESTION),
        "A spoken question to Whisper and Llama": (recording(), QUESTION),
    }
    # Speech is found on the CPU, by a network that a bare machine lacks, and which would find none in noise.
    with patch.object(VoiceActivity, "__call__", _all_speech):
        async with serving(trial, tts_voice="none", **parts) as model:
            for name, question in questions.items():
                with trial.step(name):
                    await _time_question(trial, model, name, *question)


def _small_reader(trial: Trial) -> str:
    return _save(trial.scratch, config=_llama(trial, "smolvlm decoder", 49_280))


async def time_transformers(trial: Trial) -> None:
    async with serving(trial, model=_small_reader(trial), model_impl="transformers") as model:
        await _time_step(trial, model, "A Llama of 360M that transformers runs", QUESTION)


async def time_voice(trial: Trial) -> None:
    """A real voice, which runs on the CPU beside the card's work."""
    from antiphon.models.piper.model import Catalogue  # It needs piper-tts, which may be absent.

    try:
        catalogue = Catalogue(Source(defaults.PARTS["tts_model"], ["voices.json"]))
        catalogue.files(voice := catalogue.voices.names[0])
    except (LoadError, OSError) as error:
        raise Lacking("the default voice") from error
    async with serving(trial, model=_small_reader(trial), tts_voice=voice) as model:
        reply, _ = await _answer(model, 12, QUESTION, voice=voice)
        check_sound(trial, "An answer", reply.samples)
        trial.figure("First audio of 12 letters", 1000 * reply.arrivals[0], "ms")
