"""A Speak family. Its checkpoint is a folder with a tones.json, and nothing else."""

from antiphon.plugin import AudioDelta, Footprint, InvalidRequest, Voices
from tests.toys.tones import read, sounded

ROLE, WEIGHTS = "tts_model", None
RATE = 8000


def configuration(source):
    return source.read("tones.json")


def voices(config):
    return Voices(tuple(config), {name: [voice["language"]] for name, voice in config.items()}, clones=True)


def footprint(config):
    return Footprint()


class Toner:
    def __init__(self, materials):
        self._voices = materials.config

    async def speak(self, scope, request, clauses, out):
        if request.instructions not in ("", "Shout."):
            raise InvalidRequest("This voice can only shout.", "instructions")
        loudness = self._voices.get(request.voice, {"loudness": 0.5})["loudness"]
        accent = read(request.voice_sample.samples, 16_000)[:1] if request.voice_sample else ""
        async for clause in clauses:
            text = accent + (clause.upper() if request.instructions else clause)
            await out.send(AudioDelta(0, sounded(text, RATE, loudness), RATE, says=clause))


load = Toner
