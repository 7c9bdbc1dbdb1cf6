"""Decides which tokens may come next: within a budget for reasoning, and then within a grammar."""

import asyncio
from collections import deque
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from antiphon.generation.parsers.markup import Start, Turn
from antiphon.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from antiphon.generation.structured_output.compiler import Binding

Mask = NDArray[np.bool_]
_SLOW_MASKS = ThreadPoolExecutor(1, "mask")
_GAP_TOKENS = 2  # Line breaks between the reasoning and a grammar's first token


class Constraint:
    """One choice. For each token: `prepare`, `allowed`, then `advance`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        size: int,
        eos: Collection[int],
        turn: Turn,
        budget: int | None,
        binding: "Binding | None",
    ) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos = list(eos)
        self._turn = turn
        self._budget = budget
        self._binding = binding
        self._matcher = binding.matcher.deep_copy() if binding else None
        self._is_reasoning = turn.start.is_reasoning
        is_open = turn.start is Start.UNDECIDED or (turn.start is Start.CLOSED and not binding)
        self._may_open = turn.reasoning is not None and is_open
        self._opener = tokenizer.spell(turn.reasoning.opener) if turn.reasoning else []
        self._closer = turn.reasoning.closer.encode() if turn.reasoning else b""
        self._ends = [self._closer, *([turn.calls.opener.encode()] if turn.calls and turn.functions else [])]
        self._breaks = [tokenizer.spell(text)[0] for text in ("\n", "\n\n") if tokenizer.spell(text)]
        self._forced: deque[int] = deque()
        self._tail = b""
        self._gap = 0
        self._mask: Mask | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self._matcher and not self._is_reasoning and self._matcher.is_stopped())

    async def prepare(self) -> None:
        if (binding := self._binding) and self._matcher and not self._is_reasoning:
            # A thread would cost a quick mask its place in the batch, but a slow one must not stall others.
            if binding.is_slow:
                data = await asyncio.wrap_future(_SLOW_MASKS.submit(binding.mask, self._matcher))
            else:
                data = binding.mask(self._matcher)
            bits = np.frombuffer(data, np.uint8)
            self._mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
            self._mask[self._eos] = False

    def allowed(self, logits: "NDArray[np.float32] | Tensor", may_end: bool) -> Mask | None:
        """None allows anything."""
        if self._is_reasoning and not self._forced and self._budget is not None and self._budget <= 0:
            self._forced += self._tokenizer.spell(self._closer.decode())
        if self._forced:
            return np.arange(self._size) == self._forced.popleft()
        if not (self._binding and self._matcher):
            return None
        if self._is_reasoning:
            mask = np.ones(self._size, np.bool_)
            mask[self._eos] = False
            # The grammar must see the answer from its first byte, so a marker ends with its token.
            for end in self._ends:
                for size in range(1, len(end)):
                    if self._tail.endswith(end[:size]):
                        mask[self._binding.vocabulary.overshooting(end[size:])] = False
            return mask
        assert self._mask is not None
        mask = self._mask
        if self._gap:
            mask[self._breaks] = True
        if self._may_open and not self._tail and logits.argmax() == self._opener[0]:
            mask[self._opener[0]] = True  # Only a model that means to think is offered the way out.
        mask[self._eos] = self._matcher.is_accepting() and (may_end or not mask.any())
        return mask

    def advance(self, token: int) -> None:
        piece = self._tokenizer.piece(token)
        if self._is_reasoning:
            self._reason(piece)
        elif self._gap and token in self._breaks:
            self._gap -= 1
        elif self._may_open and self._opens(token, piece):
            self._is_reasoning, self._may_open, self._tail = True, False, b""
            if self._matcher:
                self._matcher.reset()
        elif self._matcher:
            self._gap = 0
            self._matcher.consume_token(token)
            self._check()

    def _opens(self, token: int, piece: bytes) -> bool:
        assert self._turn.reasoning
        if self._matcher and token == self._opener[0] and not self._matcher.validate_tokens([token]):
            self._forced += self._opener[1:]
            self._budget = None if self._budget is None else self._budget + len(self._forced)
            return True
        opener, self._tail = self._turn.reasoning.opener.encode(), (self._tail + piece).lstrip()
        self._may_open = opener.startswith(self._tail)
        if self._budget and self._tail.startswith(opener) and self._tail != opener:
            self._budget -= 1  # This token has begun the reasoning too.
        return self._tail.startswith(opener)

    def _reason(self, piece: bytes) -> None:
        self._tail = self._tail[-max(map(len, self._ends)) :] + piece
        if self._budget is not None:
            self._budget -= 1
        if end := next((end for end in self._ends if end in self._tail), None):
            self._is_reasoning, self._gap = False, _GAP_TOKENS * bool(end == self._closer and self._matcher)
            self._forced.clear()
            if self._matcher and end != self._closer:
                self._matcher.consume_tokens(self._tokenizer.spell(end.decode()))
                self._check()

    def _check(self) -> None:
        if self._binding and self._matcher:
            self._binding.check(self._matcher)
