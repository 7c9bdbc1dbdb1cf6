"""Devices, files, settings and failures, where no model needs to answer."""

import base64
import io
import wave

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.page.browser import save_microphone
from tests.page.script import MODEL, Script
from tests.page.visit import RATE, created_items
from tests.server.served import refusal


def picture(part):
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"].removeprefix("data:image/jpeg;base64,"))))


def test_only_the_page_is_served_and_under_a_strict_policy(tiny):
    policy = tiny.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy
    for name in ("__init__.py", "..%2Fapp.py", "missing.js"):
        refusal(tiny.http.get(f"/page/{name}"), 404)


def test_it_waits_for_the_model_behind_a_prefix(visit, tiny):
    script, loading = Script(visit), [True]

    def proxy(route):
        path = route.request.url.removeprefix(f"{tiny.url}/under/here/")
        if path != "page/model":
            route.fulfill(response=route.fetch(url=f"{tiny.url}/{path}"))
        elif loading:
            route.fulfill(status=503, json={"error": {"message": "The model is still loading."}})
        else:
            route.fulfill(json=MODEL)

    visit.page.route("**/*", proxy)
    visit.page.goto(f"{tiny.url}/under/here/")
    expect(visit.notices).to_contain_text("The model is still loading.")
    expect(visit.message).to_be_hidden()
    loading.clear()
    expect(visit.state).to_have_text("Ready")
    expect(visit.notices).to_be_empty()
    assert all("/under/here/" in url for url in [*visit.urls, script.sockets[0].url])


def test_a_device_that_is_denied_missing_or_out_of_reach_is_explained(visit, tiny):
    Script(visit)
    visit.page.context.clear_permissions()
    visit.page.context.grant_permissions([])
    visit.open(tiny.url).button("Talk").click()
    expect(visit.notices).to_contain_text("The microphone is blocked")
    expect(visit.button("Talk")).to_have_attribute("aria-pressed", "false")
    visit.page.evaluate(
        "() => { navigator.mediaDevices.getUserMedia = "
        "() => Promise.reject(new DOMException('', 'NotFoundError')) }"
    )
    visit.button("Camera").click()
    expect(visit.notices).to_contain_text("No camera was found")
    visit.page.evaluate(  # As over plain HTTP from another machine
        "() => { delete Navigator.prototype.mediaDevices; "
        "Object.defineProperty(window, 'isSecureContext', { value: false }) }"
    )
    visit.button("Talk").click()
    expect(visit.notices).to_contain_text("only over HTTPS or on localhost")


def test_files_become_parts_of_one_message(visit, tiny, shared):
    script, media = Script(visit), shared / "media"
    clear = io.BytesIO()
    Image.new("RGBA", (2000, 1000)).save(clear, "png")
    visit.open(tiny.url).give("paste", {"<b>clear": clear.getvalue(), "notes.png": b"Not a picture"})
    expect(visit.notices).to_contain_text("notes.png was not added: it is not a picture")
    with visit.page.expect_file_chooser() as chooser:
        visit.button("Add files").click()
    chooser.value.set_files([media / name for name in ("big-buck-bunny.mp4", "cat.png", "jfk.flac")])
    visit.button("Remove cat.png").click()
    visit.write("Well?")

    content = script.wait_for("conversation.item.create")["item"]["content"]
    clear, *frames, track, recording, text = content
    assert picture(clear).size == (512, 256) and picture(clear).getpixel((9, 9)) == (255, 255, 255)
    assert [picture(frame).size for frame in frames] == [(256, 144)] * 4  # Its pixels are not square.
    assert len({frame["image_url"] for frame in frames}) == 4
    seconds = [len(base64.b64decode(part["audio"])) / 2 / RATE for part in (track, recording)]
    assert seconds == pytest.approx([5.3, 11], abs=0.1)
    assert text == {"type": "input_text", "text": "Well?"}
    expect(visit.page.get_by_role("listitem")).to_have_count(0)

    long = io.BytesIO()
    with wave.open(long, "wb") as file:
        file.setparams((1, 1, 3000, 0, "NONE", ""))
        file.writeframes(bytes(3000 * 121))
    visit.give("drop", {"long.wav": long.getvalue()})
    expect(visit.notices).to_contain_text("long.wav was not added: it is over the limit of 2 minutes.")


def test_settings_reach_the_session_and_are_remembered(visit, tiny):
    script = Script(visit)
    visit.open(tiny.url).button("Settings").click()
    visit.page.get_by_label("Voice").select_option("b")
    visit.page.get_by_label("Instructions").fill("Be brief.")
    visit.page.get_by_label("Speak the answers").uncheck()
    session = script.wait_for("session.update", 4)["session"]
    assert (session["instructions"], session["output_modalities"]) == ("Be brief.", ["text"])
    assert session["audio"]["output"]["voice"] == "b"
    visit.page.reload()
    assert script.wait_for("session.update", 5)["session"] == session


def test_an_idle_page_rests_until_it_is_used(visit, tiny):
    script = Script(visit)
    visit.open(tiny.url).write("Hello")
    script.begin("Hi.")
    script.end()
    visit.answer()
    script.sockets[0].close(code=1000)
    expect(visit.state).to_have_text("Resting")
    expect(visit.notices).to_be_empty()
    visit.message.click()
    script.wait_for("conversation.item.create", 3)
    assert [item["content"][0]["text"] for item in created_items(visit.sent)] == ["Hello", "Hello", "Hi."]

    visit.button("New conversation").click()
    script.wait_for("session.update", 3)
    visit.write("Afresh")
    assert script.wait_for("conversation.item.create", 4)["item"]["content"][0]["text"] == "Afresh"
    expect(visit.page.get_by_role("article")).to_have_count(1)


def test_every_control_is_in_reach_of_the_keyboard_at_phone_width(visit, tiny, shared):
    script, page = Script(visit, name="long-name-" * 20), visit.page
    page.set_viewport_size({"width": 360, "height": 640})
    visit.open(tiny.url).write("x" * 300)
    script.begin("y" * 300)
    script.delta("output_audio_transcript", "", reasoning="z" * 300)
    visit.give("drop", {"n" * 200: (shared / "media/cat.png").read_bytes(), "o" * 200: b""})
    expect(visit.notices).to_contain_text("was not added")

    visit.button("New conversation").focus()
    reached = []
    for _ in range(11):
        page.keyboard.press("Tab")
        focused = page.locator(":focus")
        reached.append((focused.get_attribute("aria-label") or focused.inner_text())[:12])
        if reached[-1] in ("Reasoning", "Camera"):
            page.keyboard.press("Enter")
        box = focused.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 360 and box["y"] + box["height"] <= 640, reached
    assert ", ".join(reached) == (
        "Settings, Conversation, Reasoning, Dismiss, Stop, Talk, Remove nnnnn, "
        "Camera, Add files, Message, Send"
    )
    expect(page.get_by_text("z" * 300)).to_be_visible()
    expect(page.locator("#preview")).to_be_visible()
    for part in ("html", "main", "header", "footer", "#notices", "#attachments"):
        assert page.locator(part).evaluate("part => part.scrollWidth - part.clientWidth") == 0, part

    visit.button("Stop").press("Space")
    script.wait_for("response.cancel")
    script.end("cancelled")
    expect(visit.message).to_be_focused()


def test_markup_stays_text(visit, tiny):
    markup = '<img src=x onerror="alert(1)"><b>bold</b> &amp; **stars**'
    script = Script(visit, name=markup, voices=[markup])
    visit.open(tiny.url).write(markup)
    assert script.wait_for("conversation.item.create")["item"]["content"][0]["text"] == markup
    script.begin(markup)
    script.delta("output_audio_transcript", "", reasoning=markup)
    script.emit("error", error={"message": markup})
    script.end("failed", status_details={"error": {"message": markup}})
    visit.answer()
    shown = visit.page.locator("[name=voice] *, .words, .reasoning p, .note, .notice p").all_text_contents()
    assert shown == [markup] * 6
    expect(visit.page.locator("b, [onerror]")).to_have_count(0)


def test_a_model_that_only_hears_takes_dictation(visit, tiny, microphone):
    script = Script(visit, max_model_len=0, sight=None, voices=[])
    save_microphone(microphone, np.zeros(RATE), RATE)
    visit.open(tiny.url).button("Talk").click()
    script.wait_for("input_audio_buffer.append")
    assert script.wait_for("session.update")["session"]["type"] == "transcription"
    script.emit("input_audio_buffer.speech_started", item_id="cough")
    script.emit("input_audio_buffer.speech_started", item_id="words")
    for item, words in {"cough": "", "words": " Dear sir"}.items():
        script.emit("conversation.item.input_audio_transcription.completed", item_id=item, transcript=words)
    expect(visit.questions.locator(".words")).to_have_text(["Dear sir"])
    expect(visit.message).to_be_hidden()
