"""A Pipecat voice agent with a tool, on this computer's microphone and speaker. Wear headphones.

pip install "pipecat-ai[openai,local]"
python with_pipecat.py
"""

import asyncio
import os

from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.local.audio import LocalAudioTransport, LocalAudioTransportParams
from pipecat.workers.runner import WorkerRunner

URL = os.environ.get("REALTIME_URL", "ws://127.0.0.1:8000/v1/realtime")
INSTRUCTIONS = "You are a voice assistant. Be brief. For the weather, always call get_weather."


async def get_weather(params: FunctionCallParams, city: str) -> None:
    """Get the current weather in a city.

    Args:
        city: The city's name.
    """
    await params.result_callback(f"It is raining in {city}, and 12 degrees.")


async def main() -> None:
    # Any other transport fits here: Daily, WebRTC or a phone line.
    transport = LocalAudioTransport(LocalAudioTransportParams(audio_in_enabled=True, audio_out_enabled=True))
    hearing = events.AudioInput(
        transcription=events.InputAudioTranscription(), turn_detection=events.SemanticTurnDetection()
    )
    settings = OpenAIRealtimeLLMService.Settings(
        system_instruction=INSTRUCTIONS,
        session_properties=events.SessionProperties(audio=events.AudioConfiguration(input=hearing)),
    )
    model = OpenAIRealtimeLLMService(base_url=URL, api_key="unused", settings=settings)
    context = LLMContext([{"role": "user", "content": "Tell me the weather in London."}], tools=[get_weather])
    user, assistant = LLMContextAggregatorPair(context)

    pipeline = Pipeline([transport.input(), user, model, transport.output(), assistant])
    worker = PipelineWorker(pipeline, params=PipelineParams(audio_in_sample_rate=24_000))
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await worker.queue_frame(LLMRunFrame())  # The agent speaks first.
    await runner.run()


if __name__ == "__main__":
    asyncio.run(main())
