"""Follows one choice's tokens, and tells what each adds to the reasoning, the answer and the calls."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from antiphon.generation.parsers.detokenizer import Detokenizer
from antiphon.generation.parsers.markup import Turn
from antiphon.generation.parsers.markup_parser import Kind, MarkupParser, Stretch
from antiphon.protocol.events import CallDelta, Logprob
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.tokenizer import Tokenizer

_SHOWN = (Kind.ANSWER, Kind.EXAMPLE)
_KEEP_BYTES = "surrogateescape"  # Bytes that are not UTF-8 must keep their length until tokens are matched.


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[CallDelta, ...]
    logprobs: tuple[Logprob, ...]  # These spell `text`.
    spoken: str
    spoken_ids: tuple[int, ...]


def _mend(text: str, errors: str = "replace") -> str:
    return text.encode(errors=_KEEP_BYTES).decode(errors=errors)


class OutputParser:
    def __init__(
        self, tokenizer: Tokenizer, turn: Turn, params: SamplingParams, drop_first_space: bool
    ) -> None:
        self.reasoning_tokens = 0
        self.markup = MarkupParser(turn)
        self._tokenizer = tokenizer
        self._text = Detokenizer(
            params.stops, params.include_stop_str_in_output, drop_first_space, _KEEP_BYTES
        )
        hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._hidden = hidden - {tokenizer.token_id(marker) for marker in turn.markers}
        self._tokens: deque[Logprob] = deque()
        self._kinds: deque[Kind] = deque()  # Of each byte that is not yet matched with its token
        self._kind = Kind.REASONING if turn.start.is_reasoning else Kind.ANSWER
        self._withheld: list[str] | None = [] if turn.reasoning_stands_in else None

    @property
    def has_stopped(self) -> bool:
        return self._text.stopped or self.markup.is_done

    def push(self, token: Logprob | None, may_stop: bool, is_last: bool, has_ended: bool = False) -> Parsed:
        """`has_ended` says that the model or its grammar made this token the last."""
        text, tokens = "", list[Logprob]()
        if token:
            piece = b"" if token.token_id in self._hidden else token.piece
            text, tokens = self._text.push(piece, token, may_stop)
        found = self.markup.push(text)
        if is_last := is_last or self.has_stopped:
            text, last_tokens = self._text.flush()
            found += self.markup.push(text, is_last=True, is_cut=not (has_ended or self.has_stopped))
            tokens += last_tokens
        stretches = [each for each in found if isinstance(each, Stretch)]
        if token and tokens == [token] and not is_last and self._is_all_answer(token, found):
            self._kind = Kind.ANSWER
            return Parsed("", text, (), (token,), text, (token.token_id,))
        self._tokens += tokens
        for kind, text in stretches:
            self._kinds += [kind] * len(text.encode(errors=_KEEP_BYTES))

        def joined(*kinds: Kind) -> str:
            return "".join(text for kind, text in stretches if kind in kinds)

        # A budget may end the reasoning in the middle of a character.
        reasoning, text = _mend(joined(Kind.REASONING), "ignore"), _mend(joined(*_SHOWN))
        calls = _join_calls([each for each in found if isinstance(each, CallDelta)])
        if self._withheld is not None:
            self._withheld.append(reasoning)
            reasoning = ""
            if text or calls:
                reasoning, self._withheld = "".join(self._withheld), None
            elif is_last:
                text = "".join(self._withheld)
        logprobs, spoken_ids = self._match_tokens()
        return Parsed(reasoning, text, calls, logprobs, _mend(joined(Kind.ANSWER)), spoken_ids)

    def _is_all_answer(self, token: Logprob, found: list[Stretch | CallDelta]) -> bool:
        """Most tokens come out as they went in, and a GPU's step has little time to match their bytes."""
        if self._tokens or self._kinds or self._withheld is not None or not found:
            return False
        texts = [each.text for each in found if isinstance(each, Stretch) and each.kind is Kind.ANSWER]
        return len(texts) == len(found) and "".join(texts).encode(errors="replace") == token.piece

    def _match_tokens(self) -> tuple[tuple[Logprob, ...], tuple[int, ...]]:
        logprobs: list[Logprob] = []
        spoken_ids: list[int] = []
        while self._tokens and len(self._tokens[0].piece) <= len(self._kinds):
            token = self._tokens.popleft()
            kinds = [self._kinds.popleft() for _ in token.piece] or [self._kind]
            self._kind, pairs = kinds[-1], list(zip(token.piece, kinds, strict=False))
            self.reasoning_tokens += Kind.REASONING in kinds or Kind.PADDING in kinds
            if Kind.ANSWER in kinds or Kind.EXAMPLE in kinds:
                logprobs.append(replace(token, piece=bytes(byte for byte, kind in pairs if kind in _SHOWN)))
            if Kind.ANSWER in kinds:  # A marker or a stop string may leave only part of a token.
                part = bytes(byte for byte, kind in pairs if kind is Kind.ANSWER)
                spoken_ids += (
                    [token.token_id]
                    if part == self._tokenizer.piece(token.token_id)
                    else self._tokenizer.encode_plain(part.decode(errors="ignore").rstrip())
                )
        return tuple(logprobs), tuple(spoken_ids)


def _join_calls(deltas: list[CallDelta]) -> tuple[CallDelta, ...]:
    calls: dict[int, CallDelta] = {}
    for delta in deltas:
        first = calls.get(delta.index, replace(delta, arguments=""))
        calls[delta.index] = replace(first, arguments=first.arguments + _mend(delta.arguments))
    return tuple(calls.values())
