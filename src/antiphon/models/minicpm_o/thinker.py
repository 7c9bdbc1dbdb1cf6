"""The language model, and how its prompts hold media."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from antiphon.models.minicpm_o.audio_encoder import AudioEncoder
from antiphon.models.minicpm_o.vision_encoder import VisionEncoder
from antiphon.nn.llama import load_decoder
from antiphon.plugin import (
    Audio,
    ChatRequest,
    CompletionRequest,
    InvalidRequest,
    LanguageModel,
    LoadError,
    Materials,
    Media,
    Part,
    Picture,
    Prompt,
    Scope,
    Sight,
    Span,
    Video,
    read_json,
)

SIGHT = Sight(image_side=4096, video_side=1280, video_fps=1.0, video_frames=128)
_MARKS: dict[type, str] = {Picture: "<|image_pad|>", Video: "<|video_pad|>", Audio: "<|audio|>"}
_RAW_KINDS = {"image": Picture, "video": Video, "audio": Audio}
_RAW_MARK = re.compile(r"\(<(image|video|audio)>\./</\1>\)|<(image|video|audio)>\./</\2>")


def _with_sound(video: Video) -> list[Media]:
    """Each frame, then the sound until the next, as the model is shown a scene live."""
    assert video.sound
    samples, total = video.sound.samples, len(video.frames)
    bounds = [len(samples) * index // total for index in range(total + 1)]
    return [
        part
        for index, frame in enumerate(video.frames)
        for part in (Video((frame,), 0), Audio(samples[bounds[index] : bounds[index + 1]]))
    ]


class Thinker(LanguageModel):
    sight = SIGHT
    default_max_tokens = 2048

    def __init__(self, materials: Materials) -> None:
        weights = load_decoder(materials.checkpoint / "llm", "model", materials.config, materials.context)
        # A message is always one text, so the template alone decides which form that takes.
        flags = replace(materials.flags, chat_template_content_format="auto")
        super().__init__(replace(materials, flags=flags), weights)
        self.eos |= {self.token("<|im_end|>"), self.token("<|endoftext|>")}
        self.sampling_defaults["temperature"] = 0.0
        self.vision_encoder, self.audio_encoder = VisionEncoder(materials), AudioEncoder(materials)
        self.bad_tokens = read_json(materials.folder / "tokenizer_config.json").get("bad_token_ids", [])
        self._kinds = {self.token(mark): kind for kind, mark in _MARKS.items()}

    def token(self, name: str) -> int:
        if (token := self.tokenizer.token_id(name)) is None:
            raise LoadError(f"The checkpoint's tokenizer has no {name}.")
        return token

    def join_texts(self, parts: Sequence[str]) -> str:
        return "".join(parts)

    def content(self, parts: Sequence[Part]) -> Any:
        trusted = self.tokenizer.trusted
        return self.chat.text(
            "".join(part if isinstance(part, str) else trusted(_MARKS[type(part)]) for part in parts)
        )

    def render(self, scope: Scope, request: ChatRequest | CompletionRequest) -> Prompt:
        if isinstance(request, ChatRequest):
            media = [
                part for message in request.messages for part in message.parts if not isinstance(part, str)
            ]
            arguments = {"use_tts_template": bool(request.voice)} | dict(request.template_arguments)
            request = replace(
                request, template_arguments=arguments, reasoning_effort=request.reasoning_effort or "none"
            )
        else:
            media = list(request.media)
            if media and isinstance(request.prompt, str):
                marked = _RAW_MARK.sub(lambda match: _MARKS[_RAW_KINDS[match[1] or match[2]]], request.prompt)
                request = replace(request, prompt=marked)
        prompt = super().render(scope, request)
        if not media:
            return prompt
        return replace(prompt, spans=self._expand(scope, self._messages(prompt.tokens, media), request))

    def _messages(self, tokens: Sequence[int], media: Sequence[Media]) -> list[list[list[int] | Media]]:
        """The prompt, cut where a message begins, with the media in the places of their marks."""
        waiting = {kind: deque(part for part in media if isinstance(part, kind)) for kind in _MARKS}
        if any(tokens.count(mark) != len(waiting[kind]) for mark, kind in self._kinds.items()):
            message = "The prompt needs one (<image>./</image>), (<audio>./</audio>) or (<video>./</video>)"
            raise InvalidRequest(f"{message} for each piece of media.", "prompt")
        opener, text = self.token("<|im_start|>"), list[int]()
        messages: list[list[list[int] | Media]] = [[text]]
        for token in tokens:
            if token == opener:
                messages.append([text := [token]])
            elif token in self._kinds:
                part = waiting[self._kinds[token]].popleft()
                messages[-1] += _with_sound(part) if isinstance(part, Video) and part.sound else [part]
                messages[-1].append(text := [])
            else:
                text.append(token)
        return messages

    def _expand(
        self, scope: Scope, messages: list[list[list[int] | Media]], request: ChatRequest | CompletionRequest
    ) -> list[Span]:
        vision, spell, numbers, spans = self.vision_encoder, self.tokenizer.encode, count(), list[Span]()
        is_numbered = request.options.get("use_image_id", vision.numbers_pictures)
        most_slices = request.options.get("max_slice_nums", vision.most_slices)
        for parts in messages:
            clips = [part for part in parts if isinstance(part, Audio)]
            sounds = iter(self.audio_encoder.spans(scope, clips) if clips else ())
            for part in parts:
                if isinstance(part, Audio):
                    spans += [Span(spell("<|audio_start|>")), next(sounds), Span(spell("<|audio_end|>"))]
                elif isinstance(part, Video):
                    spans += [span for frame in part.frames for span in vision.spans(scope, frame, 1)]
                elif isinstance(part, Picture):
                    spans.append(Span(spell(f"<image_id>{next(numbers)}</image_id>" * is_numbered)))
                    spans += vision.spans(scope, part.pixels, most_slices, "\n")
                else:
                    spans.append(Span(part))
        return [span for span in spans if span.tokens]
