"""An OpenAI Agents SDK voice agent with a tool, on this computer's microphone and speaker. Wear headphones.

pip install openai-agents sounddevice
python with_agents_sdk.py
"""

import asyncio
import os

import sounddevice
from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimePlaybackTracker, RealtimeRunner, RealtimeSession

URL = os.environ.get("REALTIME_URL", "ws://127.0.0.1:8000/v1/realtime")
INSTRUCTIONS = "You are a voice assistant. Be brief. For the weather, always call get_weather."
RATE, FRAME = 24_000, 960  # 40 ms


@function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is raining in {city}, and 12 degrees."


async def listen(session: RealtimeSession) -> None:
    with sounddevice.RawInputStream(RATE, channels=1, dtype="int16") as microphone:
        while True:
            sound, _ = await asyncio.to_thread(microphone.read, FRAME)
            await session.send_audio(bytes(sound))


async def play(unplayed: asyncio.Queue, tracker: RealtimePlaybackTracker) -> None:
    with sounddevice.RawOutputStream(RATE, channels=1, dtype="int16") as speaker:
        while True:
            item_id, sound = await unplayed.get()
            tracker.on_play_bytes(item_id, 0, sound)  # So that the history keeps only what was heard
            await asyncio.to_thread(speaker.write, sound)


async def main() -> None:
    set_tracing_disabled(True)  # Traces would go to OpenAI.
    runner = RealtimeRunner(RealtimeAgent("Assistant", instructions=INSTRUCTIONS, tools=[get_weather]))
    unplayed, tracker = asyncio.Queue(), RealtimePlaybackTracker()
    session = await runner.run(model_config={"url": URL, "api_key": "unused", "playback_tracker": tracker})
    async with session, asyncio.TaskGroup() as tasks:
        tasks.create_task(listen(session))
        tasks.create_task(play(unplayed, tracker))
        async for event in session:
            if event.type == "audio":
                for start in range(0, len(event.audio.data), 2 * FRAME):
                    unplayed.put_nowait((event.item_id, event.audio.data[start : start + 2 * FRAME]))
            elif event.type == "audio_interrupted":
                while not unplayed.empty():
                    unplayed.get_nowait()
            elif event.type == "error":
                print(event.error)


if __name__ == "__main__":
    asyncio.run(main())
