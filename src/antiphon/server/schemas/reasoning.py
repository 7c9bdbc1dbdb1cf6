"""The fields that turn thinking on or off, and bound it."""

from typing import Any, Literal

from pydantic import Field

from antiphon.protocol.errors import InvalidRequest
from antiphon.server.schemas.fields import Fields
from antiphon.server.service import Service


class ThinkFields(Fields):
    think: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    max_think_tokens: int | None = Field(None, ge=0)
    thinking_token_budget: int | None = Field(None, ge=-1)  # vLLM takes -1 for no limit.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def thinking(self, service: Service) -> dict[str, Any]:
        """Fields for `ChatRequest`."""
        service.check_prompt_size("chat_template_kwargs", chars=len(str(self.chat_template_kwargs)))
        for name in ("think", "enable_thinking", "max_think_tokens"):
            if (value := getattr(self, name)) and not service.info.reasons:
                message = f"This model does not reason, so `{name}` cannot be {str(value).lower()}."
                raise InvalidRequest(message, name, "unsupported_parameter")
        thinks = self.either("think", "enable_thinking")
        budget = self.either("max_think_tokens", "thinking_token_budget")
        switch = {"enable_thinking": thinks} if thinks is not None and service.info.reasons else {}
        return {
            "reasoning_effort": self.reasoning_effort if service.info.reasons else None,  # A hint
            "thinking_budget": None if budget == -1 else budget,
            "template_arguments": switch | self.chat_template_kwargs,
        }
