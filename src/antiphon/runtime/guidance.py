"""Compiles what a request demands of its answer, before the request is accepted."""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from antiphon.runtime.writing import Prompt
from antiphon.text.chat import template_arguments
from antiphon.text.grammars import binds_calls, describe
from antiphon.text.guide import Binding, Guide, Vocabulary, unenforceable
from antiphon.text.markup import Turn
from antiphon.text.tokenizer import Tokenizer
from antiphon.types.requests import ChatRequest, CompletionRequest, Grammar, Tools
from antiphon.types.sampling import SamplingParams

# Threads of their own, so that costly grammars do not hold up the prompts of other requests.
_COMPILERS = ThreadPoolExecutor(2, "grammar")


class Guidance:
    def __init__(self, tokenizer: Tokenizer, size: int, eos: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos = eos
        self._vocabularies: dict[bool, Vocabulary] = {}
        self._building = threading.Lock()

    async def prepare(
        self, request: ChatRequest | CompletionRequest, prompt: Prompt, params: SamplingParams
    ) -> tuple[SamplingParams, Callable[[], Guide | None]]:
        """The settings to sample with, and a maker of each choice's guide."""
        turn, tools, budget, binding = prompt.turn, None, None, None
        if isinstance(request, ChatRequest):
            tools, budget = request.tools, request.thinking_budget if turn.reasoning else None
            if turn.start.is_reasoning and template_arguments(request).get("enable_thinking") is False:
                budget = 0  # The template has no way to turn thinking off.
        opener = self._tokenizer.token_id(turn.calls.opener) if turn.calls else None
        if tools and tools.choice == "none" and opener is not None and opener < self._size:
            params = replace(params, logit_bias={opener: -100.0, **params.logit_bias})
        tools = tools if binds_calls(tools, request.grammar) else None
        if tools or request.grammar:
            binding = await asyncio.get_running_loop().run_in_executor(
                _COMPILERS, self._compile, request.grammar, tools, prompt
            )
        if not binding and budget is None:
            return params, lambda: None
        return params, lambda: Guide(self._tokenizer, self._size, self._eos, turn, budget, binding)

    def _vocabulary(self, turn: Turn) -> Vocabulary:
        """A raw prompt's answer hides markers that are special tokens, so its grammar must not use them."""
        markers = [each for each in turn.markers if self._tokenizer.has_special_token(each)]
        with self._building:
            if bool(markers) not in self._vocabularies:
                self._vocabularies[bool(markers)] = Vocabulary(
                    self._tokenizer, self._size, self._eos, markers
                )
            return self._vocabularies[bool(markers)]

    def _compile(self, grammar: Grammar | None, tools: Tools | None, prompt: Prompt) -> Binding:
        if grammar and tools:
            self._compile(grammar, None, prompt)  # Alone first, to know which is at fault.
        param = grammar.param if grammar and not tools else "tools"
        try:
            description = describe(grammar, tools, prompt.turn.calls, prompt.drop_first_space)
        except (ValueError, RecursionError) as error:
            raise unenforceable(error, param) from error
        except (TypeError, AttributeError, KeyError) as error:
            raise unenforceable("it is not a valid JSON schema", param) from error
        vocabulary = self._vocabulary(prompt.turn)
        matcher = vocabulary.matcher(description)
        matcher.compute_bitmask()  # Some faults show only now.
        if problem := matcher.get_error():
            raise unenforceable(problem, param)
        return Binding(vocabulary, matcher, param)
