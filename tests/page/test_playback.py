"""What reaches the loudspeakers, sample by sample, and what the server is told of it."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.page.script import Script
from tests.page.visit import RATE, audible, created_items, of_type


def noise(seconds):
    return np.random.default_rng(0).integers(1000, 9000, int(seconds * RATE))


def asked(visit, server):
    script = Script(visit)
    visit.open(server.url).write("Hello")
    script.wait_for("response.create")
    visit.listen(0.2)
    script.begin("One two three four.")
    return script


def test_pieces_play_with_no_gap_and_no_overlap(visit, tiny):
    script, sound = asked(visit, tiny), noise(1.2)
    for piece in np.split(sound, [20_001, 20_002, 20_130, 24_777]):
        script.sound(piece)
    script.end()
    visit.answer()
    expect(visit.state).to_have_text("Ready")
    np.testing.assert_allclose(audible(visit.output()) * 32768, sound, atol=0.5)
    visit.write("And then?")
    script.wait_for("response.create", 2)
    assert not of_type(visit.sent, "conversation.item.truncate")


@pytest.mark.parametrize("how", ["speech", "button", "escape"])
def test_an_interruption_stops_the_sound_and_reports_what_was_played(visit, tiny, how):
    script = asked(visit, tiny)
    script.sound(noise(30))
    if how == "escape":
        script.end()  # Speech comes faster than it plays.
    expect(visit.state).to_have_text("Speaking")
    visit.listen(0.3)
    if how == "speech":
        script.emit("input_audio_buffer.speech_started", item_id="question")
    elif how == "button":
        visit.button("Stop").click()
    else:
        visit.page.keyboard.press("Escape")
    cut = script.wait_for("conversation.item.truncate")
    if how != "escape":
        script.sound(noise(1))  # It was already on its way.
        script.end("cancelled")
    visit.answer()

    played_ms = len(audible(visit.output())) / RATE * 1000
    assert cut["item_id"] == "r_item"
    assert cut["audio_end_ms"] > 200
    assert cut["audio_end_ms"] == pytest.approx(played_ms, abs=60)  # The output runs a buffer ahead.
    assert len(of_type(visit.sent, "response.cancel")) == (how == "button")

    script.emit("conversation.item.truncated", item_id="r_item")
    script.wait_for("conversation.item.retrieve")
    script.emit("conversation.item.retrieved", item={"id": "r_item", "content": [{"transcript": "One two"}]})
    expect(visit.answers.locator("s")).to_have_text("three four.")
    script.sockets[0].close(code=1011)
    script.wait_for("conversation.item.create", 3)
    assert created_items(visit.sent)[-1]["content"] == [{"type": "output_text", "text": "One two"}]


def test_a_message_that_is_too_long_gets_no_answer_to_an_older_one(visit, tiny):
    script = Script(visit)
    visit.open(tiny.url).write("Hello")
    script.wait_for("response.create")
    script.emit("error", error={"code": "context_length_exceeded", "param": "item", "message": "Too long."})
    assert script.wait_for("response.cancel")


def test_the_bar_shows_work_done_during_the_pause(visit, tiny):
    script = asked(visit, tiny)
    script.end(
        timings={"turn_ended": 500, "heard": 200, "first_text": 400, "first_audio": 2000, "done": 2500}
    )
    expect(visit.answers.locator("figcaption")).to_have_text(
        "First sound in 2.00 s pause 0.50 s hearing 0.20 s reading 0.20 s voicing 1.60 s done at 2.50 s"
    )
    bar = visit.answers.locator(".bar").bounding_box()
    boxes = [span.bounding_box() for span in visit.answers.locator(".bar span").all()]
    spans = np.array([(box["x"] - bar["x"], box["width"]) for box in boxes]) / bar["width"] * 2000
    np.testing.assert_allclose(spans, [(0, 500), (0, 200), (200, 200), (400, 1600)], atol=5)
