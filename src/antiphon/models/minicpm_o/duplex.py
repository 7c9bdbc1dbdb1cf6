"""A conversation in units of one second. In each, the model hears and sees, then listens or speaks."""

import codecs
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Literal

import numpy as np
from torch import Tensor

from antiphon.models.minicpm_o.audio_encoder import StreamEncoder
from antiphon.models.minicpm_o.talking import Group
from antiphon.models.minicpm_o.thinker import Thinker
from antiphon.models.minicpm_o.token2wav import NO_SOUND
from antiphon.models.minicpm_o.window import Forgetting
from antiphon.plugin import (
    INPUT_RATE,
    Audio,
    DuplexRequest,
    Kv,
    LimitExceeded,
    Logits,
    Reaction,
    Sampler,
    SamplingParams,
    Scope,
    Span,
    Unit,
    next_logits,
)

_INSTRUCTIONS = "Streaming Omni Conversation."
_ROW_SAMPLES = INPUT_RATE // 10
_UNIT_TOKENS = 20
_UNIT_CHARACTERS = 28  # More would take over a second to say.
_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_PENALTY, _PENALISED_PICKS = 1.05, 512


class Duplex:
    def __init__(self, thinker: Thinker, scope: Scope, request: DuplexRequest) -> None:
        self._thinker, self._scope, self._request = thinker, scope, request
        self.kv, self._sound = Kv(thinker.scheduler, scope), StreamEncoder(thinker.audio_encoder, scope)
        self._listen, self._go_on, self._end_unit, self._end_turn = (
            thinker.token(f"<|{name}|>") for name in ("listen", "tts_bos", "chunk_eos", "turn_eos")
        )
        self._terminators = {self._listen, self._end_unit, thinker.token("<|chunk_tts_eos|>")}
        self._banned = np.array([self._end_unit, thinker.token("<|tts_pad|>"), *thinker.bad_tokens])
        params = SamplingParams(temperature=request.temperature, seed=request.seed).with_defaults(_SAMPLING)
        self._sampler = Sampler(params)
        self._raw_sampler = Sampler(
            SamplingParams(temperature=float(bool(params.temperature)), seed=params.seed), stage=2
        )
        self._picks: deque[int] = deque(maxlen=_PENALISED_PICKS)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")  # One may span two units.
        self._most_tokens = min(request.max_unit_tokens or _UNIT_TOKENS, _UNIT_TOKENS)
        self._units = 0
        self._turn_is_open = self._input_is_pending = self._hears_speech = False

    async def open(self, sample: Audio | None) -> list[int]:
        """Read the context, and return its tokens. An opening text begins the turn that its prompt begins."""
        thinker, request = self._thinker, self._request
        spell, plain = thinker.tokenizer.encode, thinker.tokenizer.encode_plain
        system = f"system\n{request.instructions or _INSTRUCTIONS}" + "\n" * bool(sample)
        spans, suffix = [Span(spell("<|im_start|>") + plain(system))], spell("<|im_end|>")
        if sample:
            whole_rows = Audio(sample.samples[: len(sample.samples) // _ROW_SAMPLES * _ROW_SAMPLES])
            spans += [Span(spell("<|audio_start|>")), *thinker.audio_encoder.spans(self._scope, [whole_rows])]
            suffix = spell("<|audio_end|>") + suffix
        if request.opening.strip():
            suffix += spell("\n<|im_start|>") + plain(f"user\n{request.opening}")
            suffix += spell("<|im_end|>\n<|im_start|>assistant\n")
            self._turn_is_open = self._input_is_pending = True
        spans.append(Span(suffix))
        self._check_room(spans)
        await self.kv.feed(*spans, outputs=0)
        self.forgetting = Forgetting(self.kv, request.window, suffix, spell("\n\nprevious: "))
        return [token for span in spans for token in span.tokens]

    def _check_room(self, spans: list[Span]) -> None:
        rows = len(self.kv) + sum(len(span.tokens) for span in spans)
        if rows + self._most_tokens >= self._thinker.context:
            raise LimitExceeded(
                f"The conversation is over this model's maximum context length, a limit of "
                f"{self._thinker.context} tokens (--max-model-len): a `sliding_window_mode` lets one go on.",
                code="context_length_exceeded",
            )

    async def react(self, unit: Unit) -> Group:
        thinker, start = self._thinker, len(self.kv)
        spans = [Span([thinker.token("<unit>")])]
        for index, frame in enumerate(unit.frames):  # The first of a pair is seen in more detail.
            spans += thinker.vision_encoder.spans(self._scope, frame, 1 if index else len(unit.frames))
        spans.append(Span.of(await self._sound.encode(unit.samples)))
        self._check_room(spans)
        is_forced = self._is_forced(unit)
        logits = await next_logits(self.kv, *spans)
        heard, tokens, states = len(self.kv) - start, list[int](), list[Tensor]()
        while (token := self._listen if is_forced else self._choose(logits, tokens)) not in self._terminators:
            self._turn_is_open = token != self._end_turn
            self._input_is_pending &= token in thinker.tokenizer.special_ids and self._turn_is_open
            output = await self.kv.feed(Span([token]))
            logits = output.logits[0].cpu().numpy()
            tokens.append(token)
            states.append(output.hidden)
        await self.kv.feed(Span([token, thinker.token("</unit>")]), outputs=0)
        # A unit's first token only says that it speaks.
        said, ends_turn = self._words(tokens[1:]), bool(tokens) and not self._turn_is_open
        speaks = not is_forced and bool(tokens or self._turn_is_open)
        self.forgetting.add(len(self.kv) - start, said)
        text = self._characters.decode(self._spelled(said), final=ends_turn)
        decision: Literal["speak", "listen", "forced_listen"]
        decision = "forced_listen" if is_forced else "speak" if speaks else "listen"
        reaction = Reaction(decision, text, NO_SOUND, ends_turn, heard, (*tokens, token))
        return Group(tokens[1:], states[1:], reaction=reaction, breaks_off=unit.must_listen)

    async def groups(self, units: AsyncIterator[Unit]) -> AsyncGenerator[Group, None]:
        async for unit in units:
            yield await self.react(unit)
            await self.forgetting.evict()  # While the client's next second is on its way

    def _is_forced(self, unit: Unit) -> bool:
        self._units, self._hears_speech = self._units + 1, unit.is_speech
        if unit.must_listen:
            self._turn_is_open = self._input_is_pending = False
            self._characters.reset()
        if unit.must_speak:
            self._turn_is_open = self._input_is_pending = True
            return False
        self._input_is_pending |= unit.is_speech
        is_idle = not self._turn_is_open and not self._input_is_pending
        return unit.must_listen or is_idle or self._units <= self._request.listening_units

    def _words(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token not in self._thinker.tokenizer.special_ids]

    def _spelled(self, words: list[int]) -> bytes:
        return b"".join(map(self._thinker.tokenizer.piece, words))

    def _choose(self, logits: Logits, tokens: list[int]) -> int:
        if len(tokens) >= max(self._most_tokens - 1, 1) or self._raw_sampler.sample(logits) == self._end_unit:
            return self._end_unit
        logits = logits.copy()
        logits[self._banned] = -np.inf
        logits[list(set(self._picks))] /= _PENALTY  # Whatever their sign, as the model's makers do
        pick, said = self._sampler.sample(logits), self._words(tokens[1:])
        text = self._spelled(said + self._words([pick])).decode(errors="ignore")
        if said and len(text) >= _UNIT_CHARACTERS:
            return self._end_unit
        if tokens and not (self._turn_is_open or self._hears_speech or pick in self._terminators):
            return self._listen  # A turn that has just ended is not taken up again in silence.
        self._picks.append(pick)
        return self._go_on if pick == self._listen and self._turn_is_open else pick
