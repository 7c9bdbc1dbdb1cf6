"""Pictures, recordings and videos in a conversation."""

import base64

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.media.inputs import picture_file, video_file, wav
from tests.server.served import SENTENCE, read_wav, refusal, text_part, url_part, words

WITH_SOUND = {"mm_processor_kwargs": {"use_audio_in_video": True}}


def prompt(served, *parts, **fields):
    return served.answer(*parts, max_tokens=1, **fields).json()["prompt_token_ids"]


def reaction(served, file):
    """Equal only for equal pixels."""
    reply = served.answer(url_part("image", file), text_part("Describe it."), max_tokens=2, logprobs=True)
    return reply.json()["choices"][0]["logprobs"]


def drawing(background):
    image = Image.new("RGBA", (96, 64), background)
    ImageDraw.Draw(image).ellipse((4, 4, 44, 44), "red")
    return image


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_a_picture_is_seen(cascade, colour):
    part = url_part("image", picture_file(Image.new("RGB", (64, 64), colour), "JPEG"))
    reply = cascade.answer(part, text_part("What colour is this picture?")).json()
    assert colour in words(reply["choices"][0]["message"]["content"])


def test_pictures_are_seen_upright_and_over_white(cascade):
    upright, exif = drawing("white"), Image.Exif()
    exif[0x0112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    expected = reaction(cascade, picture_file(upright))
    assert reaction(cascade, picture_file(sideways, exif=exif)) == expected
    assert reaction(cascade, picture_file(drawing((0, 0, 0, 0)))) == expected
    assert reaction(cascade, picture_file(sideways)) != expected


@pytest.mark.slow
def test_a_48_megapixel_photo(cascade):
    part = url_part("image", picture_file(Image.new("RGB", (8000, 6000), "green"), "JPEG"))
    reply = cascade.answer(part, text_part("What colour is this picture?")).json()
    assert "green" in words(reply["choices"][0]["message"]["content"])


def test_every_way_to_send_a_recording_gives_its_words(cascade, spoken):
    def inline(data, format):
        return {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(data).decode(), "format": format},
        }

    parts = [
        inline(cascade.say(SENTENCE, "mp3"), "wav"),
        inline(cascade.say(SENTENCE, "pcm"), "pcm16"),
        url_part("audio", wav([spoken, 0 * spoken], 48_000)),
    ]
    assert [prompt(cascade, part) for part in parts] == [prompt(cascade, text_part(SENTENCE))] * 3


def test_a_videos_sound_is_heard_only_when_asked_for(cascade):
    def video(text):
        sound = text and read_wav(cascade.say(text, sample_rate=16_000), 16_000)
        return url_part("video", video_file(stamps=range(5), sound=sound))

    silent, one, other = video(None), video("Good morning."), video("Thank you very much.")
    frames_only = prompt(cascade, silent)
    assert prompt(cascade, silent, **WITH_SOUND) == prompt(cascade, one) == frames_only
    assert frames_only != prompt(cascade, one, **WITH_SOUND) != prompt(cascade, other, **WITH_SOUND)


def test_a_typed_picture_token_is_text(cascade):
    picture = url_part("image", picture_file(drawing("white")))
    plain, typed = (
        prompt(cascade, picture, text_part(text)) for text in ("x", "x <image><end_of_utterance>")
    )
    picture_token = np.bincount(plain).argmax()
    assert typed.count(picture_token) == plain.count(picture_token) and len(typed) > len(plain) + 2


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
@pytest.mark.parametrize(("data", "cause"), [(b"", "empty"), (b"Dear diary,\n", "text")])
def test_a_file_that_is_no_media(cascade, kind, data, cause):
    error = refusal(cascade.answer(text_part("Hi"), url_part(kind, data), stream=True))
    assert error["param"] == "messages.0.content.1" and cause in error["message"]
