"""A checkpoint's way of chatting: what its template takes, and the markers that its answers hold."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import jinja2

from antiphon.generation.parsers.markup import CALLS, REASONING, Turn, start_after
from antiphon.generation.parsers.schemas import parameters_of
from antiphon.generation.parsers.tool_calls import to_braces
from antiphon.generation.plain_tools import describe_functions, spell_out_calls
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import InvalidRequest, LoadError
from antiphon.protocol.parts import Message, Part, ToolCall
from antiphon.protocol.requests import ChatRequest
from antiphon.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# The first sign that the template or the model's type shows decides.
_REASONING_SIGNS = {
    "<|channel>": "gemma4",
    "model_type=nemotron_h": "nemotron_v3",
    "model_type=mimo": "mimo",
    "</think>": "qwen3",
    "<think>": "qwen3",
}
_CALL_SIGNS = {
    "<|tool_call>": "gemma4",
    "<parameter=": "qwen3_xml",
    "<arg_key>": None,  # A notation that we cannot read, within the next one's markers
    "<tool_call>": "hermes",
}
_PROBE = "a1b2c3"
_TAIL_CHARS = 32


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise LoadError(f"--chat-template is neither a template nor a readable file ({error}).") from error


def _detect(flag: str, signs: Mapping[str, str | None], evidence: str) -> str | None:
    return flag if flag != "auto" else next((name for sign, name in signs.items() if sign in evidence), None)


def _template_call(call: ToolCall, needs_object: bool = False) -> dict[str, Any]:
    arguments: Any = call.arguments
    with suppress(ValueError, RecursionError):  # A call that was cut short stays as it was written.
        parsed = json.loads(arguments.strip() or "{}")
        to_braces(
            parsed
        ).encode()  # Fails on what cannot be written again: NaN, half a character, great depth
        arguments = {} if parsed is None else parsed
    if needs_object and not isinstance(arguments, dict):
        arguments = {"arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, model_type: str, flags: EngineConfig) -> None:
        self._tokenizer = tokenizer
        if flags.chat_template:
            try:
                tokenizer.replace_template(_read_template(flags.chat_template))
            except jinja2.TemplateSyntaxError as error:
                raise LoadError(f"--chat-template has an error on line {error.lineno}: {error}") from error
        template = tokenizer.template
        evidence = f"{template} model_type={model_type}"
        reasoning = _detect(flags.reasoning_parser, _REASONING_SIGNS, evidence) or "none"
        if flags.reasoning_parser == "auto" and reasoning == "qwen3" and "<｜Assistant｜>" in template:
            reasoning = "deepseek_r1"
        calls = _detect(flags.tool_call_parser, _CALL_SIGNS, evidence)
        if flags.tool_call_parser == "auto" and calls == "qwen3_xml" and reasoning == "mimo":
            calls = "mimo"
        self.turn = Turn(REASONING.get(reasoning), CALLS.get(calls or "hermes"))
        self.reasons = bool(self.turn.reasoning) or "enable_thinking" in template
        self.calls_functions = bool(self.turn.calls and template)
        # A template's own way is of use only if we can read the calls that it asks for.
        self._takes_tools = bool(calls and re.search(r"{[{%][^}]*\btools\b", template))
        is_readable = self._takes_tools or (self.turn.calls and self.turn.calls.opener in template)
        self._takes_calls = bool(calls and is_readable and "tool_calls" in template)
        content = flags.chat_template_content_format
        self.takes_parts = content == "openai" or (content == "auto" and self._needs_parts())
        probe, other = ({"role": "system", "content": self.text(text)} for text in (_PROBE, "Hi"))
        user = {"role": "user", "content": self.text("Hi")}
        self._takes_system = self._shows(probe, user)
        self._takes_systems = self._shows(probe, other, user) and self._shows(other, probe, user)
        if template:
            is_described = self.calls_functions and not self._takes_tools
            way = ", with functions described in the prompt" * is_described
            logger.info("Reasoning parser: %s. Tool call parser: %s%s.", reasoning, calls or "hermes", way)

    def _shows(self, *messages: dict[str, Any]) -> bool:
        with suppress(InvalidRequest):
            return _PROBE in self._tokenizer.render_chat(list(messages), {})
        return False

    def _needs_parts(self) -> bool:
        contents = (_PROBE, [{"type": "text", "text": _PROBE}])
        return [self._shows({"role": "user", "content": content}) for content in contents] == [False, True]

    def text(self, text: str) -> Any:
        """The content of a message that holds only text."""
        return [{"type": "text", "text": text}] if self.takes_parts else text

    def render(
        self, request: ChatRequest, content: Callable[[Sequence[Part]], Any]
    ) -> tuple[list[int], Turn]:
        """The prompt's tokens, and how to read what follows them."""
        tools, markers, tokenizer = request.tools, self.turn.calls, self._tokenizer
        offered = tools.definitions if tools and tools.choice != "none" else ()
        if offered and not markers:
            raise InvalidRequest("The server was started with --tool-call-parser none.", "tools")
        messages = request.messages if self._takes_systems else _with_one_system(request.messages)
        if markers and not self._takes_calls:
            messages = spell_out_calls(messages, markers, _template_call)
        if markers and offered and not self._takes_tools:
            messages = describe_functions(messages, offered, markers, self._takes_system)
        names = {call.id: call.name for message in messages for call in message.calls}
        needs_object = bool(markers and markers.notation != "json")
        given = [_template_message(message, content, names, needs_object) for message in messages]
        arguments = template_arguments(request)
        definitions = list(tools.definitions) if tools and self._takes_tools else None
        is_continued = request.continue_final_message
        text = tokenizer.render_chat(
            given, arguments, definitions, request.add_generation_prompt, is_continued
        )
        before = text
        if self.turn.reasoning and (is_continued or request.add_generation_prompt):
            earlier = given[:-1] if is_continued else given
            before = tokenizer.render_chat(earlier, arguments, definitions) if earlier else ""
        is_begun = is_continued and any(request.messages[-1].parts)
        wants_content = arguments.get("enable_thinking") is False or arguments.get("force_nonempty_content")
        stands_in = wants_content and self.turn.reasoning and self.turn.reasoning.may_stand_in
        return tokenizer.encode_rendered(text), replace(
            self.turn,
            start=start_after(_added(before, text), self.turn.reasoning, is_begun),
            functions={each["function"]["name"]: parameters_of(each) for each in offered},
            is_parallel=not tools or (tools.parallel and not tools.named),
            is_verbatim=request.grammar is not None,
            reasoning_stands_in=bool(stands_in) and not request.grammar,
        )


def template_arguments(request: ChatRequest) -> dict[str, Any]:
    effort = request.reasoning_effort
    implied = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
    return implied | dict(request.template_arguments)


def _with_one_system(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Joins the system messages that a conversation begins with."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    if len(leading) < 2:
        return messages
    parts = tuple(part for message in leading for part in message.parts)
    return replace(leading[0], parts=parts), *messages[len(leading) :]


def _added(before: str, after: str) -> str:
    if after.startswith(before):
        return after[len(before) :]
    if (tail := before[-_TAIL_CHARS:]) in after:  # The template wrote earlier turns in another way.
        return after.rpartition(tail)[2]
    shared = os.path.commonprefix([before, after])  # noqa: RUF071
    return after[len(re.sub(r"<[^<>\s]{0,16}\Z", "", shared)) :]  # Two markers may begin alike.


def _template_message(
    message: Message, content: Callable[[Sequence[Part]], Any], names: dict[str, str], needs_object: bool
) -> dict[str, Any]:
    optional = {
        "name": message.name or names.get(message.call_id or ""),
        "reasoning": message.reasoning,
        "reasoning_content": message.reasoning,
        "tool_calls": [_template_call(call, needs_object) for call in message.calls],
        "tool_call_id": message.call_id,
    }
    fields = {"role": message.role, "content": content(message.parts)}
    return fields | {name: value for name, value in optional.items() if value}
