"""A family from outside the package, found through its entry point."""

import json
import shutil
import tomllib
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from antiphon import Omni, SamplingParams
from antiphon.models import defaults
from antiphon.models.registry import ROLES, find
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import AudioDelta
from antiphon.protocol.parts import Audio
from antiphon.protocol.requests import SpeechRequest, TranscriptionRequest
from tests.models.served import Served, chat
from tests.models.spread import Spread
from tests.server.served import token

EXAMPLE = Path(__file__).parents[2] / "examples/morse"
CODE = {"s": "...", "o": "---", "k": "-.-", "q": "--.-"}


def install(folder, name, entry_points):
    """What pip writes for a package, less its code."""
    (record := folder / f"{name.replace('-', '_')}-1.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    lines = [
        f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in points.items())
        for group, points in entry_points.items()
    ]
    (record / "entry_points.txt").write_text("".join(lines))


@pytest.fixture
def morse(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "morse")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "morse", "words_per_minute": 120}))
    return folder


def heard(samples, dot=240):
    is_on = np.abs(np.asarray(samples)).reshape(-1, dot).max(1) > 0.1
    signs = {(True, 1): ".", (True, 3): "-", (False, 1): "", (False, 3): " "}
    return "".join(signs[on, len(list(run))] for on, run in groupby(is_on)).split()


def test_the_example_says_what_it_writes_with_its_keyer_on_another_worker(morse, tmp_path, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(tmp_path, project["name"], project["entry-points"])
    shutil.copytree(EXAMPLE / "antiphon_morse", tmp_path / "antiphon_morse")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    sampling = SamplingParams(max_tokens=12, seed=1, logit_bias={token(letter): 100 for letter in CODE})
    with Omni(str(morse), device="cpu", stage_overrides={"1": {"devices": "1"}}) as omni:
        outputs = omni.generate(
            [{"messages": [{"role": "user", "content": each}]} for each in "ab"], sampling
        )
    for text, speech in zip(outputs[::2], outputs[1::2], strict=True):
        assert len(written := text.outputs[0].text) == 12
        assert heard(speech.outputs[0].multimodal_output["audio"]) == [CODE[letter] for letter in written]


def test_the_example_imports_only_public_names():
    lines = [line for path in EXAMPLE.glob("antiphon_morse/*.py") for line in path.read_text().splitlines()]
    assert {line.split()[1] for line in lines if line.startswith("from antiphon.")} == {"antiphon.plugin"}


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    def write(code, package="first"):
        module = f"{package}_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(code)
        install(tmp_path, package, {"antiphon.models": {"morse": module, "llama": module}})
        monkeypatch.syspath_prepend(tmp_path)

    return write


TEXT_MODEL = """
from antiphon.plugin import *
ROLE, footprint = "text_model", decoder_footprint
configuration = lambda source: plain_config(source.settings | {"model_type": "llama"})
load = lambda given: LanguageModel(given, load_decoder(given.checkpoint, "model", given.config, 512))
"""
STAGED = "footprint = lambda config, stages: decoder_footprint(config)\n"


def test_a_plug_in_can_be_part_of_a_cascade(plug_in, morse, tiny_llama):
    plug_in(TEXT_MODEL)
    with Served(morse) as plugged, Served(tiny_llama) as own:
        assert plugged.one(chat("Hi", max_tokens=8)).tokens == own.one(chat("Hi", max_tokens=8)).tokens
    with pytest.raises(LoadError, match="belongs after --text-model"):
        Served(asr_model=str(morse))


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("import absent", r"could not be loaded \(No module named 'absent'\)"),
        ("def (", "could not be loaded"),
        ("footprint = None", "defines no `load`"),
        ("footprint = load = None; ROLE = 'chef'", "has the ROLE 'chef'"),
        ("footprint = load = None; configuration = lambda source: 1 / 0", "division by zero"),
        ("load = None; footprint = lambda config: config.depth", "no attribute 'depth'"),
        (TEXT_MODEL + "load = lambda given: 1 / 0", "division by zero"),
        (TEXT_MODEL + "stages = lambda *_: 1 / 0", "division by zero"),
        (TEXT_MODEL + STAGED + "stages = lambda *_: {1: lambda given: 1 / 0}", "division by zero"),
    ],
)
def test_a_broken_plug_in_is_named_and_stops_no_other_model(plug_in, morse, tiny_llama, code, complaint):
    plug_in(code)
    with pytest.raises(LoadError, match=f"of the package first .*{complaint}"):
        Served(morse)
    assert find(str(tiny_llama), ROLES, EngineConfig()).role == "text_model"


def test_two_plug_ins_for_one_kind_are_both_named(plug_in, morse):
    plug_in(TEXT_MODEL)
    plug_in(TEXT_MODEL, "second")
    with pytest.raises(LoadError, match=r"package first and .* package second each claim morse"):
        Served(morse)


RUNS_EVERY_TASK = """
import numpy as np
from antiphon.plugin import *
footprint = lambda config: Footprint()
class load:
    def __init__(self, given):
        self.info = ModelInfo(given.name, 0, True, None, ("one",), reads_aloud=True)
    def speak(self): ...  # Helpers of its own, which are no tasks
    def transcribe(self): ...
    async def warm_up(self, scope): ...
    async def run(self, scope, request, out):
        await out.send(Started())
        if isinstance(request, TranscriptionRequest):
            return await out.send(Segment(0, 1, "heard", (), "en", 0, 0))
        await out.send(AudioDelta(0, np.ones(len(request.text), np.float32), 8000))
        await out.send(Finished(0, "stop"))
"""
RECOGNISER = """
from antiphon.plugin import *
ROLE, footprint = "asr_model", lambda config: Footprint()
settings = {"word": "Hi"}
class load:
    def __init__(self, given): ...
    async def transcribe(self, scope, request):
        yield Segment(0, 1, settings["word"], (), "en", 0, 0)
"""
VOICE = """
import numpy as np
from antiphon.plugin import *
ROLE, footprint, voices = "tts_model", lambda config: Footprint(), lambda config: Voices(("one",))
class load:
    def __init__(self, given): ...
    async def speak(self, scope, request, clauses, out):
        async for clause in clauses:
            await out.send(AudioDelta(0, np.array([request.seed is not None], np.float32), 8000))
"""
SECOND = Audio(np.zeros(16_000, np.float32))


def test_a_whole_model_may_hear_and_speak_through_run_alone(plug_in, morse):
    plug_in(RUNS_EVERY_TASK)
    with Served(morse) as served:
        assert served.one(TranscriptionRequest(audio=SECOND)).text == "heard"
        assert len(served.one(SpeechRequest(text="Four", voice="one")).samples) == 4


def test_a_recogniser_is_heard_by_an_llm_and_may_have_settings_of_its_own(plug_in, morse, tiny_llama):
    plug_in(RECOGNISER)
    with Spread(tiny_llama, asr_model=str(morse), device="cpu") as spread:
        spoken, typed = spread.all([chat(SECOND, max_tokens=1), chat("Hi", max_tokens=1)])
    assert spoken.prompt == typed.prompt


def test_a_voice_is_repeatable_where_the_checkpoint_makes_its_text_so(plug_in, morse, tiny_llama, tmp_path):
    plug_in(VOICE)
    greedy = shutil.copytree(tiny_llama, tmp_path / "greedy")
    (greedy / "generation_config.json").write_text('{"temperature": 0}')
    asking = {"voice": "one", "max_tokens": 2, "logit_bias": {token("k"): 100}}
    with Served(greedy, tts_model=str(morse)) as served:
        replies = served.all([chat("Hi", temperature=each, **asking) for each in (None, 1)])
    assert [[each.samples[0] for each in reply.only(AudioDelta)] for reply in replies] == [[1], [0]]


def test_a_part_cannot_take_the_voices_stage(plug_in, morse):
    plug_in(VOICE + "stages = lambda *_: {1: None}")
    with pytest.raises(LoadError, match="Stage 1 is claimed twice"):
        Served(morse)


def test_a_whole_model_refuses_a_voice_without_fetching_one(plug_in, morse, monkeypatch):
    plug_in(RUNS_EVERY_TASK)
    monkeypatch.setitem(defaults.PARTS, "tts_model", str(morse.parent))  # It holds no model.
    with pytest.raises(LoadError, match="takes no other parts"):
        Served(morse, tts_voice="one")
