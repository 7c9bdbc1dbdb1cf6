"""LiveKit's OpenAI plugin holds a spoken turn with a running server, given only its address."""

import asyncio

import aiohttp
import turn
from livekit import rtc
from livekit.plugins.openai.realtime import RealtimeModel


async def speak(session, pieces):
    for piece in pieces:
        session.push_audio(rtc.AudioFrame(piece, turn.RATE, 1, len(piece) // 2))
        await asyncio.sleep(turn.PIECE_SECONDS)


async def main():
    pieces, errors, transcripts, answers = turn.question(), [], [], asyncio.Queue()
    async with aiohttp.ClientSession() as http:
        session = RealtimeModel(base_url=turn.SOCKET_URL, api_key="unused", http_session=http).session()
        session.on("error", lambda event: errors.append(event))
        session.on("input_audio_transcription_completed", lambda event: transcripts.append(event.transcript))
        session.on("generation_created", lambda event: answers.put_nowait(event))
        await session.update_instructions(turn.INSTRUCTIONS)
        await speak(session, pieces)
        message = await anext(aiter((await answers.get()).message_stream))
        sound = b"".join([bytes(frame.data) async for frame in message.audio_stream])
        text = "".join([piece async for piece in message.text_stream])
        await session.aclose()
    assert not errors, errors
    turn.check(transcripts[-1], text, sound)


asyncio.run(asyncio.wait_for(main(), 120))
