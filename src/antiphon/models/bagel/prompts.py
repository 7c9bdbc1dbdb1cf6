"""What each of the four tasks tells the model, with and without thinking."""

import re
from dataclasses import dataclass, replace

from antiphon.models.bagel.plans import GEN_THINK_SYSTEM_PROMPT as PLAN_FIRST
from antiphon.models.bagel.plans import VLM_THINK_SYSTEM_PROMPT as REASON_FIRST
from antiphon.plugin import (
    ChatRequest,
    CompletionRequest,
    InvalidRequest,
    LoadError,
    Message,
    Part,
    Picture,
    Tokenizer,
    template_arguments,
)

OPENER, CLOSER, PICTURE_MARK, LATENT_MARK = "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|fim_middle|>"
# The checkpoint's own template would add Qwen's system message, which this model was not trained with.
TEMPLATE = (
    "{% for each in messages %}{{ '<|im_start|>' + each.role + '\\n' + each.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# vLLM-Omni's clients write the markers themselves, around the text of a user's message.
_WRAPPED = re.compile(
    rf"(<\|im_start\|>(system\n)?(?P<prompt>{re.escape(PLAN_FIRST)}|{re.escape(REASON_FIRST)})<\|im_end\|>\n?)?"
    r"(<\|fim_middle\|>)?<\|im_start\|>(user\n(<\|image_pad\|>\n){0,32})?(?P<text>.*)<\|im_end\|>"
    r"(\n<\|im_start\|>assistant\n)?",
    re.DOTALL,
)


def token_of(tokenizer: Tokenizer, text: str) -> int:
    if (token := tokenizer.token_id(text)) is None:
        raise LoadError(f"The checkpoint's tokenizer has no {text} token.")
    return token


def thinks(request: ChatRequest) -> bool:
    return bool(template_arguments(request).get("enable_thinking"))


def _is_prompt(text: Part, prompt: str) -> bool:
    return isinstance(text, str) and text.split(maxsplit=len(prompt)) == prompt.split()


def with_think_prompt(request: ChatRequest) -> ChatRequest:
    """For an answer in text. A client's system message follows the prompt in the same turn."""
    if not thinks(request):
        return request
    has_system = bool(request.messages) and request.messages[0].role == "system"
    system, *others = request.messages if has_system else (Message("system", ()), *request.messages)
    parts = (REASON_FIRST, *(part for part in system.parts if not _is_prompt(part, REASON_FIRST)))
    return replace(request, messages=(replace(system, parts=parts), *others))


def only_pictures(parts: list[Part]) -> list[Picture]:
    if not all(isinstance(part, str | Picture) for part in parts):
        raise InvalidRequest("This model takes text and pictures, but no sound or video.", "messages")
    return [part for part in parts if isinstance(part, Picture)]


def unwrapped(text: str) -> str:
    return match["text"] if (match := _WRAPPED.fullmatch(text)) else text


def without_wrappers(request: ChatRequest, always_plans: bool) -> ChatRequest:
    """The think prompt, before a wrapper or as a system message, asks for thinking."""
    messages, prompts = list[Message](), list[Part]()
    for message in request.messages:
        if message.role == "system":
            prompts += message.parts
        elif message.role == "user":
            matches = [isinstance(part, str) and _WRAPPED.fullmatch(part) for part in message.parts]
            prompts += [match["prompt"] for match in matches if match and match["prompt"]]
            parts = (
                match["text"] if match else part for match, part in zip(matches, message.parts, strict=True)
            )
            message = replace(message, parts=tuple(parts))
        messages.append(message)
    arguments = template_arguments(request)
    is_asked = any(_is_prompt(each, PLAN_FIRST if request.drawing else REASON_FIRST) for each in prompts)
    if is_asked or (always_plans and request.drawing):
        arguments.setdefault("enable_thinking", True)
    return replace(request, messages=tuple(messages), template_arguments=arguments)


@dataclass(frozen=True)
class Commission:
    """What to draw. The model reads `system`, the pictures, then `text`, with no roles."""

    system: str
    pictures: list[Picture]
    text: str
    thinks: bool

    @classmethod
    def of(cls, request: ChatRequest | CompletionRequest) -> "Commission":
        if isinstance(request, ChatRequest):
            parts = [(message.role, part) for message in request.messages for part in message.parts]
            texts = [(role, part) for role, part in parts if isinstance(part, str)]
            system = [text for role, text in texts if role == "system"]
            text = " ".join(text for role, text in texts if role == "user")
            pictures, plans = only_pictures([part for _, part in parts]), thinks(request)
        elif isinstance(request.prompt, str):
            turns = re.split(
                "|".join(map(re.escape, (OPENER, CLOSER, PICTURE_MARK, LATENT_MARK))), request.prompt
            )
            *system, text = [turn for turn in turns if turn.strip()] or [""]
            pictures = only_pictures([*request.media])
            plans = any(_is_prompt(each, PLAN_FIRST) for each in system)
        else:
            raise InvalidRequest("The prompt for a picture must be text, not token ids.", "prompt")
        if plans:
            system = [PLAN_FIRST, *(each for each in system if not _is_prompt(each, PLAN_FIRST))]
        return cls("\n".join(system), pictures, text, plans)
