"""A stand-in for the socket, where a test needs exact sound or an exact order of events."""

import base64
import json

import numpy as np

from tests.page.visit import of_type

SIGHT = {"image_side": 512, "video_side": 256, "video_fps": 1, "video_frames": 4}
MODEL = {"name": "m", "max_model_len": 99, "hears": True, "sight": SIGHT, "voices": ["a", "b"]}


class Script:
    def __init__(self, visit, **model):
        self.visit, self.sockets = visit, []
        visit.page.route("**/page/model", lambda route: route.fulfill(json=MODEL | model))
        visit.page.route_web_socket("**/v1/realtime", self._accept)

    def _accept(self, socket):
        self.sockets.append(socket)
        socket.on_message(self._receive)
        self.emit("session.created", session={})

    def _receive(self, frame):
        self.visit.sent.append(event := json.loads(frame))
        if event["type"] == "conversation.item.create":
            self.emit("conversation.item.added", item=event["item"])

    def emit(self, kind, **fields):
        self.sockets[-1].send(json.dumps({"type": kind, **fields}))

    def wait_for(self, kind, count=1):
        self.visit.until(lambda: len(of_type(self.visit.sent, kind)) >= count)
        return of_type(self.visit.sent, kind)[count - 1]

    def begin(self, text, id="r"):
        self.id = id
        self.emit("response.created", response={"id": id})
        self.emit("conversation.item.added", item={"id": f"{id}_item", "role": "assistant"})
        self.delta("output_audio_transcript", text)

    def delta(self, kind, delta, **fields):
        self.emit(
            f"response.{kind}.delta", response_id=self.id, item_id=f"{self.id}_item", delta=delta, **fields
        )

    def sound(self, samples):
        self.delta("output_audio", base64.b64encode(np.asarray(samples, "<i2").tobytes()).decode())

    def end(self, status="completed", **fields):
        self.emit("response.done", response={"id": self.id, "status": status, **fields})
