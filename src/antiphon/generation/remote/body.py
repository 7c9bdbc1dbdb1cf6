"""A request, as the body that the other server takes."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from antiphon.generation.chat_format import template_arguments
from antiphon.generation.parsers.markup import CALLS
from antiphon.generation.plain_tools import describe_functions, spell_out_calls
from antiphon.generation.remote.history import PAUSE, alternating, with_results_after_calls
from antiphon.generation.remote.upstream import Json
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import Message, Part, Picture, Pixels, ToolCall, Video
from antiphon.protocol.requests import ChatRequest, CompletionRequest, Grammar, Tools
from antiphon.protocol.sampling import SamplingParams

_ANY_JSON = {"description": "Any JSON"}
PLAIN_CALLS = CALLS["hermes"]
_SAMPLING = """temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty logit_bias
    seed max_tokens min_tokens ignore_eos stop_token_ids include_stop_str_in_output skip_special_tokens"""


@dataclass(frozen=True)
class Endpoint:
    """What the start found out about the other server."""

    model: str
    engine: str = ""  # Its models' `owned_by`
    limit_field: str = "max_tokens"  # OpenAI's newer models refuse this name.
    sees: bool = False
    opens_reasoning: bool = False  # Its template does, so that an answer holds only the closing tag.
    takes_any_order: bool = True  # Of roles
    takes_calls: bool = True  # Otherwise functions are described in the prompt, and we read the calls.

    @property
    def is_like_vllm(self) -> bool:
        return self.engine in ("vllm", "antiphon")

    @property
    def takes_template_arguments(self) -> bool:
        return self.is_like_vllm or self.engine in ("llamacpp", "sglang")

    @property
    def continues_answers(self) -> bool:
        """It would write on in a last message that is the assistant's. Ollama's models are the library's."""
        return self.engine in ("llamacpp", "library")


def _picture(pixels: Pixels, high_detail: bool = False) -> Json:
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=95, subsampling=0)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": "high"} if high_detail else {})}


def _content(part: Part) -> list[Json]:
    if isinstance(part, Video):
        return [_picture(frame) for frame in part.frames]
    return [
        _picture(part.pixels, part.high_detail)
        if isinstance(part, Picture)
        else {"type": "text", "text": part}
    ]


def _call(call: ToolCall) -> Json:
    """With an object for arguments. Ollama and llama.cpp refuse a whole conversation for any other."""
    arguments: Any = None
    with suppress(ValueError, RecursionError):
        arguments = json.loads(call.arguments.strip() or "{}")
    arguments = arguments if isinstance(arguments, dict) else {"arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _message(message: Message) -> Json:
    texts = [part for part in message.parts if isinstance(part, str)]
    content: Any = "\n".join(texts)
    if len(texts) < len(message.parts):
        content = [each for part in message.parts for each in _content(part)]
    calls = [_call(call) for call in message.calls]
    for call in calls:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    others = {
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "name": not message.call_id and message.name,
    }
    return {"role": message.role, "content": content} | {name: each for name, each in others.items() if each}


def _conversation(request: ChatRequest, endpoint: Endpoint) -> Sequence[Message]:
    messages: Sequence[Message] = request.messages
    if not request.continue_final_message:
        messages = list(with_results_after_calls(messages))
    if not endpoint.takes_calls:
        messages = spell_out_calls(messages, PLAIN_CALLS, _call)
        if functions := offered(request.tools):
            messages = describe_functions(messages, functions, PLAIN_CALLS, takes_system=True)
    if endpoint.continues_answers and request.add_generation_prompt and messages[-1].role == "assistant":
        messages = [*messages, PAUSE]
    return messages if endpoint.takes_any_order else list(alternating(messages))


def offered(tools: Tools | None) -> list[Mapping[str, Any]]:
    """A named function is offered alone, since llama.cpp and Ollama take no name in `tool_choice`."""
    if not tools or tools.choice == "none":  # Ollama would call one all the same.
        return []
    return [each for each in tools.definitions if tools.named in (None, each["function"]["name"])]


def _tools(tools: Tools, endpoint: Endpoint) -> Json:
    if tools.choice == "required" and not endpoint.takes_calls:
        message = "The text model's chat template has no tool calls, so its server cannot force one."
        raise InvalidRequest(message, "tool_choice", "unsupported_parameter")
    functions = offered(tools)
    if not (functions and endpoint.takes_calls):
        return {}
    return (
        {"tools": functions}
        | ({"tool_choice": "required"} if tools.choice == "required" else {})
        | ({} if tools.parallel else {"parallel_tool_calls": False})
    )


def _format(grammar: Grammar, endpoint: Endpoint) -> Json:
    # llama.cpp enforces neither `json_object` nor an empty schema.
    if grammar.kind == "json" and grammar.source == {"type": "object"} and endpoint.engine != "llamacpp":
        return {"response_format": {"type": "json_object"}}
    if grammar.kind == "json":
        schema = {"name": "answer", "schema": _ANY_JSON if grammar.source in (True, {}) else grammar.source}
        strict = {"strict": True} if grammar.is_strict else {}
        return {"response_format": {"type": "json_schema", "json_schema": schema | strict}}
    if not endpoint.is_like_vllm:  # Others would ignore it in silence.
        message = f"The text model's server cannot enforce `{grammar.param}`: use a JSON schema."
        raise InvalidRequest(message, grammar.param, "unsupported_parameter")
    return {"structured_outputs": {grammar.kind: grammar.source}}


def _sampling(params: SamplingParams, endpoint: Endpoint) -> Json:
    """Only what was asked for, so that the other server's own defaults apply."""
    plain = SamplingParams()
    renamed = {"max_tokens": endpoint.limit_field}
    if endpoint.engine == "llamacpp":
        renamed["repetition_penalty"] = "repeat_penalty"
    values = {name: getattr(params, name) for name in _SAMPLING.split()}
    given = {
        renamed.get(name, name): value for name, value in values.items() if value != getattr(plain, name)
    }
    return given | ({"stop": params.stops} if params.stops else {})


def _reasoning(request: ChatRequest, endpoint: Endpoint) -> Json:
    arguments, effort = template_arguments(request), request.reasoning_effort
    arguments.pop("reasoning_effort", None)
    if not endpoint.takes_template_arguments:  # There, only the effort turns thinking on or off.
        arguments.pop("verbosity", None)
        if (thinks := arguments.pop("enable_thinking", None)) is not None:
            effort = (effort if effort not in (None, "none") else "medium") if thinks else "none"
    fields: Json = {"reasoning_effort": effort, "chat_template_kwargs": arguments or None}
    fields["thinking_token_budget"] = request.thinking_budget
    return {name: value for name, value in fields.items() if value is not None}


def body_of(request: ChatRequest | CompletionRequest, endpoint: Endpoint) -> Json:
    """For one choice. Slow if it has pictures."""
    body = {"model": endpoint.model, "stream": True, "stream_options": {"include_usage": True}}
    body |= _sampling(request.sampling, endpoint) | (
        _format(request.grammar, endpoint) if request.grammar else {}
    )
    if isinstance(request, CompletionRequest):
        for name, is_given in ("echo", request.echo), ("logprobs", request.sampling.logprobs is not None):
            if is_given:
                raise InvalidRequest(
                    f"`{name}` is not passed on to another server.", name, "unsupported_parameter"
                )
        if request.media:
            raise InvalidRequest("With this text model, media need `messages`, not a raw prompt.", "prompt")
        return body | {"prompt": request.prompt}
    if not endpoint.sees and any(
        not isinstance(part, str) for each in request.messages for part in each.parts
    ):
        raise InvalidRequest("This model cannot see pictures or video.", "messages")
    if (alternatives := request.sampling.logprobs) is not None:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    if not request.add_generation_prompt:
        body |= {"add_generation_prompt": False, "continue_final_message": request.continue_final_message}
    body |= _reasoning(request, endpoint) | (_tools(request.tools, endpoint) if request.tools else {})
    return body | {"messages": [_message(each) for each in _conversation(request, endpoint)]}
