"""Compiles what a request demands of its answer, before the request is accepted."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from antiphon.generation.chat_format import template_arguments
from antiphon.generation.parsers.markup import Start, Turn
from antiphon.generation.parsers.schemas import binds_calls
from antiphon.generation.structured_output.constraint import Constraint
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from antiphon.generation.structured_output.compiler import Compiler

# Threads of their own, so that costly grammars do not hold up the prompts of other requests.
_COMPILERS = ThreadPoolExecutor(2, "grammar")


class StructuredOutput:
    def __init__(self, tokenizer: Tokenizer, size: int, eos: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos = eos

    @cached_property
    def _compiler(self) -> "Compiler":
        # Only a request with a grammar needs llguidance.
        from antiphon.generation.structured_output.compiler import Compiler

        return Compiler(self._tokenizer, self._size, self._eos)

    async def prepare(
        self,
        request: ChatRequest | CompletionRequest,
        turn: Turn,
        drop_first_space: bool,
        params: SamplingParams,
    ) -> tuple[SamplingParams, Callable[[], Constraint | None]]:
        """The settings to sample with, and a maker of each choice's constraint."""
        tools, budget, binding = None, None, None
        if isinstance(request, ChatRequest):
            tools, budget = request.tools, request.thinking_budget if turn.reasoning else None
            is_off = template_arguments(request).get("enable_thinking") is False
            if is_off and turn.reasoning and turn.start not in (Start.CLOSED, Start.MID_ANSWER):
                budget = 0  # The template has no way to turn thinking off.
        opener = self._tokenizer.token_id(turn.calls.opener) if turn.calls else None
        if tools and tools.choice == "none" and opener is not None and opener < self._size:
            params = replace(params, logit_bias={opener: -100.0, **params.logit_bias})
        tools = tools if binds_calls(tools, request.grammar) else None
        if tools or request.grammar:
            binding = await asyncio.get_running_loop().run_in_executor(
                _COMPILERS, self._compiler.compile, request.grammar, tools, turn, drop_first_space
            )
            binding.check_copies(params.n)
        if not binding and budget is None:
            return params, lambda: None
        return params, lambda: Constraint(self._tokenizer, self._size, self._eos, turn, budget, binding)
