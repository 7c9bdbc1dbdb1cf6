"""A voice agent with a tool on a phone line: Twilio's Media Streams, in 8 kHz mu-law from end to end.

pip install "openai[realtime]"
python phone_line.py

Put TLS in front of it, and answer calls with <Connect><Stream url="wss://HOST/"/></Connect>.
"""

import asyncio
import base64
import json
import os

from openai import AsyncOpenAI
from openai.resources.realtime.realtime import AsyncRealtimeConnection
from websockets.asyncio.server import ServerConnection, serve

URL = os.environ.get("REALTIME_URL", "ws://127.0.0.1:8000/v1/realtime")
MU_LAW, BYTES_PER_MS, PIECE = {"type": "audio/pcmu"}, 8, 800
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
SESSION = {
    "type": "realtime",
    "instructions": "You are a voice assistant. Be brief. For the weather, always call get_weather.",
    "tools": [{"type": "function", **WEATHER}],
    "audio": {
        "input": {"format": MU_LAW, "turn_detection": {"type": "semantic_vad"}},
        "output": {"format": MU_LAW},
    },
}


def get_weather(city: str) -> str:
    return f"It is raining in {city}, and 12 degrees."


class Call:
    def __init__(self, phone: ServerConnection, line: AsyncRealtimeConnection) -> None:
        self.phone, self.line, self.stream = phone, line, ""
        self.sent: dict[str, int] = {}  # Bytes of each answer since the caller last spoke
        self.heard: dict[str, int] = {}

    async def listen(self) -> None:
        async for text in self.phone:
            message = json.loads(text)
            if message["event"] == "start":
                self.stream = message["streamSid"]
            elif message["event"] == "media":
                await self.line.input_audio_buffer.append(audio=message["media"]["payload"])
            elif message["event"] == "mark":
                item, size = message["mark"]["name"].split()
                self.heard[item] = int(size)

    async def tell_phone(self, event: str, **fields: object) -> None:
        await self.phone.send(json.dumps({"event": event, "streamSid": self.stream, **fields}))

    async def play(self, item: str, sound: bytes) -> None:
        """The line returns each mark once the sound before it has been played."""
        for start in range(0, len(sound), PIECE):
            piece = sound[start : start + PIECE]
            self.sent[item] = self.sent.get(item, 0) + len(piece)
            await self.tell_phone("media", media={"payload": base64.b64encode(piece).decode()})
            await self.tell_phone("mark", mark={"name": f"{item} {self.sent[item]}"})

    async def interrupt(self) -> None:
        sent, heard, self.sent, self.heard = self.sent, self.heard, {}, {}
        await self.tell_phone("clear")
        for item, size in sent.items():
            if (played := heard.get(item, 0)) < size:
                await self.line.conversation.item.truncate(
                    item_id=item, content_index=0, audio_end_ms=played // BYTES_PER_MS
                )

    async def answer(self) -> None:
        async for event in self.line:
            if event.type == "response.output_audio.delta":
                await self.play(event.item_id, base64.b64decode(event.delta))
            elif event.type == "input_audio_buffer.speech_started":
                await self.interrupt()
            elif event.type == "response.done" and event.response.status == "completed":
                calls = [item for item in event.response.output if item.type == "function_call"]
                for call in calls:
                    result = {"call_id": call.call_id, "output": get_weather(**json.loads(call.arguments))}
                    await self.line.conversation.item.create(item={"type": "function_call_output", **result})
                if calls:
                    await self.line.response.create()
            elif event.type == "error":
                print(event.error.message)


async def pick_up(phone: ServerConnection) -> None:
    base = URL.removesuffix("/realtime")
    client = AsyncOpenAI(base_url=base.replace("ws", "http", 1), websocket_base_url=base, api_key="unused")
    async with client, client.realtime.connect(model="gpt-realtime") as line, asyncio.TaskGroup() as tasks:
        await line.session.update(session=SESSION)
        call = Call(phone, line)
        answering = tasks.create_task(call.answer())
        await call.listen()
        answering.cancel()


async def main() -> None:
    async with serve(pick_up, "127.0.0.1", 8765) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
