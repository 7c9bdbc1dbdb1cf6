"""Hands a chat's answer to the talker: in passages, or for a listener, group by group as it is written."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing
from dataclasses import dataclass, replace

from antiphon.models.minicpm_o.talking import Group, TalkerState
from antiphon.models.minicpm_o.thinker import Thinker
from antiphon.plugin import Context, Event, Narrator, Prompt, Scope, Sink, Span, Stage, TextDelta, passages

_GROUP_TOKENS = 10
_READ_ROWS = 64  # Each row comes with logits, which are large.


async def _read(kv: Context, tokens: list[int], ends_text: bool) -> Group:
    chunks = (tokens[start : start + _READ_ROWS] for start in range(0, len(tokens), _READ_ROWS))
    states = [(await kv.feed(Span(chunk), outputs=len(chunk))).hidden for chunk in chunks]
    return Group(tokens, states, ends_text)


@dataclass(frozen=True)
class Narration:
    thinker: Thinker
    talking: Stage[TalkerState, Group]
    passage_tokens: int
    scope: Scope
    state: TalkerState
    out: Sink[Event]

    async def prepare(self, first: Context, prompt: Prompt) -> Narrator:
        """Each choice reads its spoken tokens again after the prompt, for their states."""
        prompted, room = first.fork(), self.thinker.context - len(prompt.tokens)
        ending = self.thinker.token("<|tts_eos|>")

        async def narrate(choice: int, deltas: AsyncIterator[TextDelta]) -> bool:
            unsaid: list[int] = []

            async def think(to_talker: Sink[int]) -> None:
                left = room
                async for delta in deltas:
                    for token in delta.returned_ids[:left]:
                        await to_talker.send(token)
                    unsaid.extend(delta.returned_ids[left:])
                    left = 0 if delta.token_id == ending else max(0, left - len(delta.returned_ids))

            text = self.scope.stream(think, room)  # The text need not wait for its slower speech.
            state = replace(self.state, manner=replace(self.state.manner, choice=choice))
            with closing(prompted.fork()) as kv:
                async with aclosing(self._groups(kv, text)) as groups:
                    was_stopped = await self.talking(self.scope, state, groups, self.out)
            async for _ in text:  # The speech may end before the text does.
                pass
            return bool(was_stopped or b"".join(map(self.thinker.tokenizer.piece, unsaid)).strip())

        return narrate

    async def _groups(self, kv: Context, text: AsyncIterator[int]) -> AsyncGenerator[Group, None]:
        if not self.state.manner.is_streamed:
            parts: list[list[int]] = [[]]
            async for token in passages(text, self.thinker.tokenizer.piece, self.passage_tokens):
                if token is None:
                    parts.append([])
                else:
                    parts[-1].append(token)
            for part in filter(None, parts):
                yield await _read(kv, part, ends_text=part is parts[-1])
            return
        following = await anext(text, None)
        while following is not None:
            tokens: list[int] = []
            while following is not None and len(tokens) < _GROUP_TOKENS:
                tokens.append(following)
                following = await anext(text, None)
            yield await _read(kv, tokens, ends_text=following is None)
