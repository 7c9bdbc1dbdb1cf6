"""MiniCPM-o: its goldens in one batch, and how long a spoken unit takes, alone and eight at once."""

import asyncio
import statistics

import numpy as np

from antiphon.models.minicpm_o.model import MiniCpmO
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.duplex import DuplexRequest, Reaction, Unit
from antiphon.protocol.parts import Audio
from antiphon.tasks import Model
from benchmarks.gpu.driver import ask, converse, running
from benchmarks.gpu.enlarged import enlarge
from benchmarks.gpu.full_size import check_sound, refusing_nan, serving
from benchmarks.gpu.trial import Trial
from benchmarks.inputs.minicpm_cases import SOUND_TOLERANCE, Case, Cases

_CODE_SAMPLES = 960
_UNIT_TOKENS = 7  # Five spoken, which is a brisk pace
_CROWD = 8
_VOICE_SECONDS = 6  # Token2wav attends to the voice, so its length counts.


async def _chat_holds(model: Model, cases: Cases, case: Case) -> bool:
    reply = await ask(model, cases.chat_request(case))
    expected = case["prompt_ids"], case["output_ids"], _CODE_SAMPLES * len(case.get("speech_tokens", ()))
    return (reply.prompt, reply.tokens, np.isfinite(reply.samples).sum()) == expected


async def _duplex_holds(model: Model, cases: Cases, case: Case) -> bool:
    reactions = converse(model, cases.duplex_request(case), cases.units(case))
    written = [list(reaction.token_ids) async for reaction, *_ in reactions]
    return written == [unit["output_ids"][:-1] for unit in case["units"]]


async def check(trial: Trial) -> None:
    cases, some = Cases(trial.data), slice(trial.sized(None, 1))
    async with running(EngineConfig(str(cases.tiny), dtype="float32", device=trial.device)) as model:
        checks = {f"chat {name}": _chat_holds(model, cases, cases.chat[name]) for name in [*cases.chat][some]}
        checks |= {
            f"duplex {name}": _duplex_holds(model, cases, cases.duplex[name])
            for name in [*cases.duplex][some]
        }
        for name, holds in zip(checks, await asyncio.gather(*checks.values()), strict=True):
            trial.check(name, holds)
        assert isinstance(model, MiniCpmO)
        for name in [*cases.token2wav][some]:
            error = await cases.token2wav_error(model.talking.playing.token2wav, name)
            trial.check(f"Token2wav {name}", error <= SOUND_TOLERANCE, f"{error:.1e} off")


async def time_units(trial: Trial) -> None:
    cases, (count, crowd) = Cases(trial.data), trial.sized((10, _CROWD), (1, 2))
    enlarge(cases.tiny, trial.scratch)
    frame = cases.pixels("media/frame_0.png")
    voice = Audio(cases.stream[: trial.sized(_VOICE_SECONDS, 2)].ravel())

    async def hold(seed: int, has_camera: bool) -> list[tuple[Reaction, float, float]]:
        request = DuplexRequest(seed=seed, max_unit_tokens=_UNIT_TOKENS, voice_sample=voice)
        seconds = (cases.stream[(seed + index) % len(cases.stream)] for index in range(count + 1))
        units = (Unit(second, (frame,) * has_camera, must_speak=True) for second in seconds)
        return [each async for each in converse(model, request, units)]

    async def milliseconds(seed: int, has_camera: bool) -> list[float]:
        return [1000 * taken for *_, taken in await hold(seed, has_camera)][1:]  # The first reads the voice.

    async with serving(trial, model=str(trial.sized(trial.scratch, cases.tiny))) as model:
        with refusing_nan(trial, "A conversation"):
            sounds = [reaction.samples for reaction, *_ in await hold(0, True)]
        check_sound(trial, "A conversation", np.concatenate(sounds))
        for name, has_camera in ("A spoken unit", False), ("A spoken unit with a camera frame", True):
            trial.figure(name, statistics.median(await milliseconds(1, has_camera)), "ms", "250 ms")
        together = await asyncio.gather(*(milliseconds(2 + seed, False) for seed in range(crowd)))
        slowest = max(map(statistics.mean, together))
        trial.figure(f"A unit of the slowest of {crowd} conversations", slowest, "ms", "1000 ms")
