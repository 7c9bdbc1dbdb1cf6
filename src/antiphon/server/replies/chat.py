"""One choice of a chat's reply, whole or streamed."""

import time
import uuid
from collections.abc import Iterator, Sequence

from antiphon.protocol.events import AudioDelta, CallDelta, Drawn, Event, Finished, Logprob, TextDelta
from antiphon.server.replies.choices import Choice, Plan, logprob_entries
from antiphon.server.replies.speech import Broadcast, Recording, to_base64
from antiphon.server.schemas.chat import ChatBody
from antiphon.server.schemas.fields import Json
from antiphon.server.service import Service
from antiphon.server.stores.transcripts import LIFETIME_SECONDS

ChunkPart = tuple[Json, Json]


class Answer:
    """One choice. `message` gives it whole; `opening` and `parts` give it as a stream."""

    def __init__(self, index: int, body: ChatBody, speaks: bool, service: Service) -> None:
        self._index = index
        self._body = body
        self._speaks = speaks
        self._service = service
        self._shows_text = body.wants_text
        self._choice = Choice()
        self._audio_id = f"audio_{uuid.uuid4().hex}"
        self._recording = Recording(body.audio.format)
        self._broadcast = (
            Broadcast(body.audio.format) if speaks and body.stream and body.in_openai_shape else None
        )

    def add(self, event: Event) -> None:
        self._choice.add(event)
        if isinstance(event, AudioDelta) and not self._broadcast:
            self._recording.add(event)
        elif isinstance(event, Finished) and self._speaks:
            self._service.transcripts.current().add(self._audio_id, self._choice.text)

    def _fields(self, logprobs: Sequence[Logprob], token_ids: list[int], reason: str | None = None) -> Json:
        entries = logprob_entries(logprobs, self._body.return_tokens_as_token_ids)
        has_logprobs = entries or (self._body.logprobs and not self._body.stream)
        fields = {
            "index": self._index,
            "logprobs": {"content": entries} if has_logprobs else None,
            "finish_reason": reason,
        }
        return fields | ({"token_ids": token_ids} if self._body.return_token_ids and token_ids else {})

    def _reasoning(self, text: str | None) -> Json:
        """vLLM's clients read the first name, and many others the second."""
        return {"reasoning": text, "reasoning_content": text} if text and self._body.include_reasoning else {}

    def _call(self, call: CallDelta) -> Json:
        more = {"function": {"arguments": call.arguments}}
        return {"index": call.index} | (self._choice.call(call.index, call.arguments) if call.name else more)

    def message(self) -> Json:
        choice, calls = self._choice, self._choice.tool_calls
        has_content = self._body.wants_text and (choice.text or not (calls or choice.reasoning))
        message: Json = {
            "role": "assistant",
            "content": choice.text if has_content else None,
            "refusal": None,
        }
        message |= self._reasoning(choice.reasoning) | ({"tool_calls": calls} if calls else {})
        fields = self._fields(choice.logprobs, choice.token_ids, choice.reason) | {"message": message}
        if self._speaks:
            file, fields["audio_metadata"] = self._recording.take()
            message["audio"] = {
                "id": self._audio_id,
                "data": to_base64(file),
                "transcript": choice.text,
            } | _expiry()
        return fields

    def _part(self, delta: Json, modality: str = "text", reason: str | None = None) -> ChunkPart:
        return self._fields((), [], reason) | {"delta": delta}, {"modality": modality}

    def opening(self) -> ChunkPart:
        # The stock client joins repeated strings, so the role and the id are sent only here.
        if self._broadcast:
            return self._part({"role": "assistant", "audio": {"id": self._audio_id, "transcript": ""}})
        return self._part({"role": "assistant", "content": ""})

    def parts(self, event: Event) -> Iterator[ChunkPart]:
        self.add(event)
        if isinstance(event, TextDelta):
            delta: Json = (
                {"audio": {"transcript": event.text}} if self._broadcast else {"content": event.text}
            )
            if not (event.text and (self._broadcast or self._shows_text)):
                delta = {}
            delta |= self._reasoning(event.reasoning)
            if event.calls:
                delta["tool_calls"] = list(map(self._call, event.calls))
            if delta or event.logprobs or self._body.return_token_ids:
                yield self._fields(event.logprobs, [event.token_id]) | {"delta": delta}, {"modality": "text"}
        elif isinstance(event, AudioDelta):
            yield from self._audio_parts(event)
        elif isinstance(event, Finished):
            if self._speaks:
                yield from self._audio_parts(None)
            delta = (
                {"content": ""} if self._service.conventions.empty_last_content and not self._speaks else {}
            )
            yield self._part(delta, "audio" if self._speaks else "text", event.reason)

    def _audio_parts(self, delta: AudioDelta | None) -> Iterator[ChunkPart]:
        """None stands for the end."""
        if self._broadcast:
            for piece in self._broadcast.add(delta) if delta else self._broadcast.close() or [b""]:
                yield self._part({"audio": {"data": to_base64(piece)}}, "audio")
            if not delta:
                yield self._part({"audio": _expiry()}, "audio")
            return
        file, facts = self._recording.take(is_last=not delta)
        if facts["frame_count"]:
            choice, extras = self._part({"content": to_base64(file)}, "audio")
            yield choice | {"audio_metadata": facts}, extras


class DrawnAnswer(Answer):
    """A picture and its plan, in vLLM-Omni's shape: `content` is a list."""

    def __init__(self, index: int, body: ChatBody, service: Service) -> None:
        super().__init__(index, body, False, service)
        self.plan = Plan()
        self._lists_text = service.conventions.text_beside_picture and not body.wants_text
        self._shows_text = True

    def add(self, event: Event) -> None:
        super().add(event)
        if isinstance(event, TextDelta):
            self.plan.add(event)
        elif isinstance(event, Drawn):
            self._pixels = event.pixels

    def _content(self) -> list[Json]:
        url = f"data:image/{self._body.output_format};base64,{to_base64(self._body.encode(self._pixels))}"
        return [{"type": "image_url", "image_url": {"url": url}}]

    def picture(self) -> Json:
        """A choice of its own. If text was asked for too, `message` has the plan."""
        choice = self._choice
        message: Json = {"role": "assistant", "content": self._content(), "refusal": None}
        if self._body.wants_text:
            return self._fields((), [], choice.reason) | {"message": message}
        if self._lists_text and choice.text:
            message["content"] += [{"type": "text", "text": choice.text}]
        message |= self._reasoning(choice.reasoning)
        return self._fields(choice.logprobs, choice.token_ids, choice.reason) | {"message": message}

    def opening(self) -> ChunkPart:
        return super().opening() if self._body.wants_text else self._part({"role": "assistant"}, "image")

    def parts(self, event: Event) -> Iterator[ChunkPart]:
        if isinstance(event, Finished):
            yield self._part({}, "image", event.reason)
            return
        yield from super().parts(event)
        if isinstance(event, Drawn):
            yield self._part({"content": self._content()}, "image")


def _expiry() -> Json:
    return {"expires_at": int(time.time()) + LIFETIME_SECONDS}
