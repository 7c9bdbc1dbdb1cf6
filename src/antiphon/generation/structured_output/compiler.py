"""Compiles grammars for one model's tokens."""

import re
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from antiphon.generation.parsers.markup import Turn
from antiphon.generation.structured_output.grammars import describe
from antiphon.generation.structured_output.notations import MAX_DESCRIPTION_CHARS
from antiphon.generation.structured_output.trial import Trials
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.requests import Grammar, Tools
from antiphon.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_TOO_COMPLEX = "it is too complex"
# Processor seconds for one mask: what it may take for ever, in a burst, and at the very most
_USUAL_SECONDS, _BURST_SECONDS, _MAX_SECONDS = 0.002, 0.05, 0.5


def _unenforceable(cause: object, param: str) -> InvalidRequest:
    lines = str(cause).replace("<non-verbose>", "").strip().splitlines() or [""]
    reason = next((line for line in lines if line.startswith("error: ")), lines[0])
    reason = re.sub(r"^(error: |at \d+\(\d+\): )+", "", reason)[:300].rstrip(".: ")
    reason = "nothing satisfies it" if reason.startswith("NoExtension") else reason
    return InvalidRequest(f"`{param}` cannot be enforced: {reason}.", param)


class Vocabulary:
    """Tokens as llguidance sees them. Markers are plain text here, as they are to the parser."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos: Collection[int], markers: list[str]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(eos, default=size)  # llguidance needs one, even if the model has none.
        self.tokens = [*map(tokenizer.piece, range(size)), *([] if eos else [b"end"])]
        special = tokenizer.special_ids - set(map(tokenizer.token_id, markers))
        self.special_token_ids = [*(token for token in special if token < size), *eos, self.eos_token_id]
        self.overshooting = cache(self._overshooting)
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.spell(text.decode())

    def _overshooting(self, text: bytes) -> list[int]:
        return [token for token, piece in enumerate(self.tokens) if piece.startswith(text) and piece != text]


@dataclass
class Binding:
    """A compiled grammar, at its start."""

    vocabulary: Vocabulary
    matcher: LLMatcher
    param: str
    size: int
    _overtime: float = 0.0

    @property
    def is_slow(self) -> bool:
        return self._overtime > _BURST_SECONDS

    def mask(self, matcher: LLMatcher) -> bytes:
        """A bit for each token that a copy of the grammar allows next. Releases the interpreter lock."""
        started = time.thread_time()
        bits = matcher.compute_bitmask()
        self.check(matcher)
        if (seconds := time.thread_time() - started) > _MAX_SECONDS:
            raise _unenforceable(_TOO_COMPLEX, self.param)
        self._overtime = max(0.0, self._overtime + seconds - _USUAL_SECONDS)
        return bits

    def check_copies(self, copies: int) -> None:
        if copies * self.size > MAX_DESCRIPTION_CHARS:
            raise _unenforceable(f"{_TOO_COMPLEX} for {copies} choices", self.param)

    def check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise _unenforceable(matcher.get_error(), self.param)


class Compiler:
    def __init__(self, tokenizer: Tokenizer, size: int, eos: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos = eos
        self._vocabularies: dict[tuple[str, ...], Vocabulary] = {}
        self._building = threading.Lock()
        self._trials = Trials()

    def _vocabulary(self, turn: Turn) -> Vocabulary:
        """A raw prompt's answer hides markers that are special tokens, so its grammar must not use them."""
        markers = [each for each in turn.markers if self._tokenizer.has_special_token(each)]
        with self._building:
            if (key := tuple(markers)) not in self._vocabularies:
                self._vocabularies[key] = Vocabulary(self._tokenizer, self._size, self._eos, markers)
            return self._vocabularies[key]

    def compile(self, grammar: Grammar | None, tools: Tools | None, turn: Turn, after_space: bool) -> Binding:
        """Slow, so call it on a thread."""
        if grammar and tools:
            self.compile(grammar, None, turn, after_space)  # Alone first, to know which is at fault.
        param = grammar.param if grammar and not tools else "tools"
        try:
            description = describe(grammar, tools, turn.calls, after_space)
        except (ValueError, RecursionError) as error:
            raise _unenforceable(error, param) from error
        except (TypeError, AttributeError, KeyError) as error:
            raise _unenforceable("it is not a valid JSON schema", param) from error
        if not self._trials.survives(description):
            raise _unenforceable(_TOO_COMPLEX, param)
        vocabulary = self._vocabulary(turn)
        matcher = LLMatcher(vocabulary.compiled, description, log_level=0, limits=_LIMITS)
        binding = Binding(vocabulary, matcher, param, len(description))
        binding.mask(matcher)  # Some faults show only now.
        return binding
