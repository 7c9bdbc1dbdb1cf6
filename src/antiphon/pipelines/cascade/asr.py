"""Puts the words of each recording into the prompt, in the recording's place."""

from dataclasses import fields, replace

from antiphon.engine.scope import Scope
from antiphon.generation.language_model import LanguageModel
from antiphon.loader.materials import Ears
from antiphon.protocol.errors import NO_EARS, InvalidRequest
from antiphon.protocol.parts import Audio, Message, Part, Video
from antiphon.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest, TranscriptionRequest
from antiphon.text.recordings import quote_recording


class Hearing:
    def __init__(self, ears: Ears | None, scope: Scope, language: str | None) -> None:
        self._ears = ears
        self._scope = scope
        self._language = language

    async def _words(self, audio: Audio) -> str:
        if not self._ears:
            raise InvalidRequest(NO_EARS, "messages")
        segments = self._ears.transcribe(
            self._scope, TranscriptionRequest(audio=audio, language=self._language)
        )
        return "".join([segment.text async for segment in segments]).strip()

    async def _parts(self, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """Speech alone is what the person says. Beside typed text, it is something that they show."""
        is_typed = any(isinstance(part, str) and part.strip() for part in parts)
        heard: list[Part] = []
        for part in parts:
            if isinstance(part, Audio):
                words = await self._words(part)
                heard.append(quote_recording(words) if is_typed else words)
            else:
                heard.append(part)
                if isinstance(part, Video) and part.sound and (words := await self._words(part.sound)):
                    heard.append(f'The video says: "{words}"')
        return tuple(heard)

    async def chat(self, request: ChatRequest) -> ChatRequest:
        messages = [replace(message, parts=await self._parts(message.parts)) for message in request.messages]
        return replace(request, messages=tuple(messages))

    async def completion(
        self, request: CompletionRequest, model: LanguageModel
    ) -> ChatRequest | CompletionRequest:
        prompt, tokenizer = request.prompt, model.tokenizer
        if not request.media:
            return request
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
