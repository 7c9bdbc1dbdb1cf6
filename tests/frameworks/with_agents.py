"""`openai-agents` holds a spoken turn with a running server, given only its address."""

import asyncio

import agents
import turn
from agents.realtime import RealtimeAgent, RealtimeRunner


async def speak(session, pieces):
    for piece in pieces:
        await session.send_audio(piece)
        await asyncio.sleep(turn.PIECE_SECONDS)


async def main():
    agents.set_tracing_disabled(True)
    runner, sound = RealtimeRunner(RealtimeAgent("Constraint", instructions=turn.INSTRUCTIONS)), b""
    pieces, texts = turn.question(), {}
    async with await runner.run(model_config={"url": turn.SOCKET_URL, "api_key": "unused"}) as session:
        speaking = asyncio.create_task(speak(session, pieces))
        async for event in session:
            assert event.type != "error", event.error
            if event.type == "audio":
                sound += event.audio.data
            elif event.type == "history_updated":
                texts = {item.role: item.content[0].transcript for item in event.history if item.content}
            elif event.type == "agent_end":
                break
        await speaking
    turn.check(texts["user"], texts["assistant"], sound)


asyncio.run(asyncio.wait_for(main(), 120))
