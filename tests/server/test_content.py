"""Chat and Responses spell a conversation differently, and the model is given the same one."""

import base64

import numpy as np
from fastapi.testclient import TestClient

from antiphon.media.image import encode_image
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import Finished, Started
from antiphon.protocol.info import ModelInfo, Sight
from antiphon.protocol.parts import Message, ToolCall
from antiphon.server.app import build_app
from antiphon.server.service import Service

PICTURE = "data:;base64," + base64.b64encode(encode_image(np.zeros((8, 8, 3), np.uint8), "png")).decode()
SECOND = {"type": "input_audio", "input_audio": {"data": "A" * 64_000, "format": "pcm16"}}
FUNCTION = {"name": "f", "arguments": "{}"}
CHAT = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "c", "function": FUNCTION}]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "3"}]},
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": PICTURE, "detail": "high"}}, SECOND],
    },
]
RESPONSES = [
    {"role": "developer", "content": "Be brief."},
    {"type": "reasoning", "summary": [{"text": "Hm."}]},
    {"type": "function_call", "call_id": "c", **FUNCTION},
    {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "3"}]},
    {"role": "user", "content": [{"type": "input_image", "image_url": PICTURE, "detail": "high"}, SECOND]},
]


class Reader:
    config, placements, info = EngineConfig(), (), ModelInfo("m", 99, True, Sight(64, 64, 1, 1), ())

    async def run(self, request, conversation):
        self.messages = request.messages
        yield Started(())
        yield Finished(0, "stop")


def test_both_apis_give_the_same_messages():
    for path, body in ("chat/completions", {"messages": CHAT}), ("responses", {"input": RESPONSES}):
        TestClient(build_app(Service(worker := Reader()))).post(f"/v1/{path}", json=body).raise_for_status()
        *words, last = worker.messages
        assert words == [
            Message("system", ("Be brief.",)),
            Message("assistant", ("",), reasoning="Hm.", calls=(ToolCall("c", "f", "{}"),)),
            Message("tool", ("3",), call_id="c"),
        ]
        picture, sound = last.parts
        assert picture.high_detail and picture.pixels.shape == (8, 8, 3) and sound.seconds == 1
