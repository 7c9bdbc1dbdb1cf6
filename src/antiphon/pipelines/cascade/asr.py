"""Puts the words of each recording into the prompt, in the recording's place."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile

from antiphon.engine.scope import Scope
from antiphon.generation.language_model import LanguageModel
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import Task
from antiphon.protocol.parts import Audio, Message, Part, Transcript, Video
from antiphon.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest, TranscriptionRequest
from antiphon.tasks import Generate, Transcribe
from antiphon.text.turn_ends import has_words


def _check_for_words(given: Sequence[Message], heard: Sequence[Message]) -> None:
    """An LLM that is told nothing makes up a question. The person's last messages count as one."""
    turn = list(takewhile(lambda message: message.role == "user", reversed(heard)))
    parts = [part for message in given[len(given) - len(turn) :] for part in message.parts]
    is_typed = any(isinstance(part, str) and part.strip() for part in parts)
    is_wordless = all(isinstance(part, str) and not has_words(part) for each in turn for part in each.parts)
    if is_wordless and not is_typed and any(isinstance(part, Audio) for part in parts):
        message = "No words were heard in the recording, and nothing else was asked."
        raise InvalidRequest(message, "messages", "no_speech")


@dataclass(frozen=True)
class Transcribing:
    """A live conversation has its recordings' words already, and sends each as a `Transcript`."""

    asr: Transcribe | None
    scope: Scope
    language: str | None

    async def _words(self, audio: Audio) -> str:
        if not self.asr:
            raise Task.TRANSCRIBE.refusal("messages")
        segments = self.asr.transcribe(self.scope, TranscriptionRequest(audio=audio, language=self.language))
        return "".join([segment.text async for segment in segments]).strip()

    async def _parts(self, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """Speech alone is what the person says. Beside typed text, it is something that they show."""
        is_typed = any(
            isinstance(part, str) and not isinstance(part, Transcript) and part.strip() for part in parts
        )
        heard: list[Part] = []
        for part in parts:
            if isinstance(part, Audio | Transcript):
                words = await self._words(part) if isinstance(part, Audio) else str(part)
                heard.append(f'The recording says: "{words}"' if is_typed else words)
            else:
                heard.append(part)
                if isinstance(part, Video) and part.sound and (words := await self._words(part.sound)):
                    heard.append(f'The video says: "{words}"')
        return tuple(heard)

    async def chat(self, request: ChatRequest) -> ChatRequest:
        messages = [replace(message, parts=await self._parts(message.parts)) for message in request.messages]
        _check_for_words(request.messages, messages)
        return replace(request, messages=tuple(messages))

    async def completion(
        self, request: CompletionRequest, model: Generate
    ) -> ChatRequest | CompletionRequest:
        prompt = request.prompt
        if not (request.media and isinstance(model, LanguageModel)):
            return request
        tokenizer = model.tokenizer
        if isinstance(prompt, str) and not tokenizer.has_special_token(prompt):
            # No template has been applied, and so none marks where the media go.
            message = Message("user", (*request.media, prompt) if prompt else request.media)
            shared = {field.name: getattr(request, field.name) for field in fields(GenerationRequest)}
            return await self.chat(ChatRequest(messages=(message,), **shared))
        parts = await self._parts(request.media)
        tokens = (
            tokenizer.encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else list(prompt)
        )
        if words := [part for part in parts if isinstance(part, str)]:
            # These templates have no mark for sound, so the words close the last finished turn.
            place = max(
                (index for index, token in enumerate(tokens) if token in model.eos), default=len(tokens)
            )
            tokens[place:place] = tokenizer.encode_plain(" " + "\n".join(words))
        return replace(
            request, prompt=tuple(tokens), media=tuple(part for part in parts if not isinstance(part, str))
        )
