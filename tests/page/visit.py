"""One visit to the page: what a person does there, and what crosses its socket."""

import base64
import io
import json
import time
from pathlib import Path

import av
import numpy as np
from playwright.sync_api import expect

RATE = 24_000
PATIENCE = 60  # Seconds, only so that a failure ends
expect.set_options(timeout=PATIENCE * 1000)

SEND_FILES = """([how, files]) => {
  const data = new DataTransfer();
  for (const [name, base64] of files) {
    data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], name));
  }
  const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
  document.body.dispatchEvent(new (how === "drop" ? DragEvent : ClipboardEvent)(how, options));
}"""


class Visit:
    def __init__(self, context):
        self.page = page = context.new_page()
        self.sent, self.received, self.urls, self.errors = [], [], [], []
        page.add_init_script(path=Path(__file__).with_name("tap.js"))
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("websocket", self._watch)
        self.state, self.notices = page.locator("#state"), page.get_by_role("alert")
        self.questions, self.answers = page.locator(".turn.user"), page.locator(".turn.assistant")
        self.message = page.get_by_role("textbox", name="Message")

    def _watch(self, socket):
        self.urls.append(socket.url)
        socket.on("framesent", lambda frame: self.sent.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: self.received.append(json.loads(frame)))

    def open(self, url):
        self.page.goto(url)
        expect(self.state).to_have_text("Ready")
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def write(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def answer(self, index=0):
        """The words of an answer, once it is whole."""
        expect(self.answers.nth(index)).to_have_attribute("aria-busy", "false")
        return self.answers.nth(index).locator(".words").text_content()

    def give(self, how, files):
        """Drops or pastes files, which have no type: a name maps to its bytes."""
        self.page.evaluate(SEND_FILES, [how, [[n, base64.b64encode(b).decode()] for n, b in files.items()]])

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(20)  # Playwright delivers events only inside its own calls.
        return result

    def listen(self, seconds):
        """Waits by the output's own clock."""
        end = self.page.evaluate("outputSeconds()") + seconds
        self.until(lambda: self.page.evaluate("outputSeconds()") > end)

    def output(self):
        """All that has reached the loudspeakers, as a WebM file. It can be taken once."""
        self.listen(0.3)
        return base64.b64decode(self.page.evaluate("takeOutput()"))


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def created_items(events):
    return [event["item"] for event in of_type(events, "conversation.item.create")]


def audible(recording):
    """The samples from the first sound to the last."""
    with av.open(io.BytesIO(recording)) as file:
        frames = list(file.decode(audio=0))
    assert (frames[0].sample_rate, frames[0].layout.nb_channels) == (RATE, 1)
    return np.trim_zeros(np.concatenate([frame.to_ndarray()[0] for frame in frames]))
