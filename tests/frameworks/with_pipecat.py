"""Pipecat holds a spoken turn with a running server, given only its address."""

import asyncio

import turn
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner


class Speaker(FrameProcessor):
    """Stands where a transport's output would."""

    def __init__(self):
        super().__init__()
        self.sound, self.answers = b"", asyncio.Queue()

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSAudioRawFrame):
            self.sound += frame.audio
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            self.answers.put_nowait(self.sound)
            self.sound = b""
        await self.push_frame(frame, direction)


async def main():
    heard = events.AudioInput(
        transcription=events.InputAudioTranscription(),
        turn_detection=events.SemanticTurnDetection(),
        noise_reduction=events.InputAudioNoiseReduction(type="near_field"),
    )
    settings = OpenAIRealtimeLLMService.Settings(
        system_instruction=turn.INSTRUCTIONS,
        session_properties=events.SessionProperties(audio=events.AudioConfiguration(input=heard)),
    )
    model = OpenAIRealtimeLLMService(api_key="unused", base_url=turn.SOCKET_URL, settings=settings)
    context, speaker, errors = LLMContext([{"role": "user", "content": "Say hello."}]), Speaker(), []
    user, assistant = LLMContextAggregatorPair(context)
    worker, runner = PipelineWorker(Pipeline([user, model, speaker, assistant])), WorkerRunner()
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame.error))
    await runner.add_workers(worker)
    pieces, running = turn.question(), asyncio.create_task(runner.run())

    await worker.queue_frame(frames.LLMRunFrame())  # Pipecat's bots speak first.
    assert await speaker.answers.get()
    for piece in pieces:
        await worker.queue_frame(frames.InputAudioRawFrame(piece, turn.RATE, 1))
        await asyncio.sleep(turn.PIECE_SECONDS)
    sound = await speaker.answers.get()
    await worker.queue_frame(frames.EndFrame())
    await running
    assert not errors, errors
    *_, asked, answered = context.get_messages()
    turn.check(asked["content"], answered["content"], sound)


asyncio.run(asyncio.wait_for(main(), 120))
