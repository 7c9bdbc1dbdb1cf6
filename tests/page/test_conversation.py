"""The page and a real model, end to end."""

import pytest
from playwright.sync_api import expect

from tests.page.browser import save_microphone
from tests.page.visit import of_type
from tests.server.served import read_wav, words

GREEDY = """window.WebSocket = class extends WebSocket {
  constructor(url) {
    window.socket = super(url);
    const update = { type: "session.update", session: { temperature: 0 } };
    this.addEventListener("open", () => this.send(JSON.stringify(update)));
  }
}"""


@pytest.fixture(autouse=True)
def repeatable_answers(visit):
    visit.page.add_init_script(GREEDY)


def ask_aloud(visit, cascade, microphone, question):
    save_microphone(microphone, read_wav(cascade.say(question, sample_rate=48_000), 48_000), 48_000)
    visit.button("Talk").click()


def test_a_spoken_question_is_answered_aloud(visit, cascade, microphone):
    ask_aloud(visit.open(cascade.url), cascade, microphone, "What is the capital of France?")
    answer = visit.answer()
    assert words(visit.questions.locator(".words").text_content()) == words("What is the capital of France?")
    assert "paris" in words(answer)
    expect(visit.answers.locator("figcaption")).to_contain_text("First sound in")
    expect(visit.answers.locator(".bar .pause, .bar .hearing")).to_have_count(2)

    expect(visit.state).to_have_text("Listening")
    assert "paris" in cascade.hear(visit.output(), "output.webm", "audio/webm")
    assert not of_type(visit.received, "error")


def test_a_dropped_picture_is_seen_and_a_stopped_answer_keeps_what_was_played(visit, cascade, shared):
    visit.open(cascade.url).give("drop", {"picture": (shared / "media/cat.png").read_bytes()})
    visit.write("Describe this animal in detail.")
    expect(visit.questions.get_by_role("img", name="picture")).to_be_visible()
    expect(visit.answers.locator(".words")).to_contain_text("cat")
    expect(visit.state).to_have_text("Speaking")
    visit.listen(0.5)
    visit.button("Stop").click()

    expect(visit.answers.locator("s")).not_to_be_empty()
    kept = of_type(visit.received, "conversation.item.retrieved")[0]["item"]["content"][0]["transcript"]
    assert kept.strip() and visit.answer() == kept.strip() + visit.answers.locator("s").text_content()
    assert not of_type(visit.received, "error")


def test_the_camera_sends_a_frame_as_speech_starts_and_keeps_only_the_newest(visit, cascade, microphone):
    visit.open(cascade.url).button("Camera").click()
    expect(visit.button("Camera")).to_have_attribute("aria-pressed", "true")
    ask_aloud(visit, cascade, microphone, "What is the main color of this picture?")
    assert "green" in words(visit.answer())  # Chromium's test pattern
    visit.write("Hello")
    deleted = visit.until(lambda: of_type(visit.received, "conversation.item.deleted"))
    visit.until(lambda: len(of_type(visit.received, "response.created")) == 2)

    added = [event["item"] for event in of_type(visit.received, "conversation.item.added")]
    kinds = [item["content"][0]["type"] for item in added if item["role"] == "user"]
    assert kinds == ["input_image", "input_audio", "input_image", "input_text"]
    assert [event["item_id"] for event in deleted] == [added[0]["id"]]
    assert not of_type(visit.received, "error")


def test_reasoning_is_folded_away(visit, thinker):
    visit.open(thinker.url).button("Settings").click()
    visit.page.get_by_label("Speak the answers").uncheck()
    visit.page.get_by_label("Think first").select_option("Never")
    visit.page.get_by_label("Think first").select_option("As the model prefers")
    visit.page.keyboard.press("Escape")
    expect(visit.state).to_have_text("Ready")
    visit.write("What is two plus three?")
    assert visit.answer().strip() == "The answer is 5."
    expect(visit.page.get_by_role("status")).to_have_text("The answer is 5.")
    expect(visit.answers.locator("figcaption")).to_contain_text("First word in")
    reasoning = visit.page.get_by_text("Two plus three makes five.")
    expect(reasoning).to_be_hidden()
    visit.page.get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()
    assert not of_type(visit.received, "error")


def test_a_model_that_only_writes_hides_what_it_lacks(visit, tiny):
    visit.open(tiny.url).button("Settings").click()
    names = visit.page.locator(":is(button, label):visible").evaluate_all(
        "all => all.map(each => each.ariaLabel ?? each.firstChild.data.trim())"
    )
    assert names == ["New conversation", "Settings", "Instructions", "Send"]
    visit.give("drop", {"dot.gif": b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"})
    expect(visit.notices).to_contain_text("dot.gif was not added: this model cannot see.")


def test_a_lost_connection_is_explained_and_the_conversation_restored(visit, thinker):
    visit.open(thinker.url).write("What is two plus three?")
    visit.answer()
    visit.page.route("**/page/model", lambda route: route.abort())
    visit.page.evaluate("socket.close(4000)")
    expect(visit.notices).to_contain_text("The connection to the server was lost.")
    visit.write("Still there?")
    expect(visit.notices).to_contain_text("Your message has not been sent")
    expect(visit.message).to_have_value("Still there?")

    visit.received.clear()
    visit.page.unroute("**/page/model")
    visit.until(lambda: len(of_type(visit.received, "conversation.item.done")) == 2)
    items = [event["item"] for event in of_type(visit.received, "conversation.item.done")]
    assert [(item["role"], item["content"][0]["text"]) for item in items] == [
        ("user", "What is two plus three?"),
        ("assistant", "The answer is 5."),
    ]
    expect(visit.notices).to_be_empty()
