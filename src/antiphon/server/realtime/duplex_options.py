"""The session's fields for a duplex conversation. vLLM-Omni's clients put most in `extra_body`."""

from typing import Literal

from pydantic import AliasChoices, Field

from antiphon.protocol.duplex import Window
from antiphon.protocol.errors import InvalidRequest
from antiphon.server.schemas.fields import Fields, Name
from antiphon.server.service import Service

_NEED_DUPLEX = ("initial_user_text", "force_listen_count", "sliding_window_mode")


class DuplexOptions(Fields):
    auto_response: bool = False
    ref_audio: str = ""
    initial_user_text: str = Field(
        default="", validation_alias=AliasChoices("duplex_initial_user_text", "initial_user_text")
    )
    force_listen_count: int = Field(default=0, ge=0)
    overlap_policy: Name = "listen_only"
    playback_commit_policy: Literal["ack_only", "commit_all_on_done"] = "commit_all_on_done"
    idle_timeout_s: float | None = Field(default=None, gt=0)
    sliding_window_mode: Name | None = None
    basic_window_high_tokens: int | None = None
    basic_window_low_tokens: int | None = None
    context_max_units: int = Window.units
    context_previous_max_tokens: int = Window.memory_tokens

    def check_duplex(self, service: Service, is_duplex: bool, where: str) -> None:
        if self.ref_audio and not service.info.clones_voices:
            message = "This model cannot imitate a voice."
            raise InvalidRequest(message, f"{where}.ref_audio", "unsupported_parameter")
        for name in () if is_duplex else _NEED_DUPLEX:
            if getattr(self, name) and (name, getattr(self, name)) != ("sliding_window_mode", "off"):
                message = f"`{name}` needs a duplex model, and `auto_response`."
                raise InvalidRequest(message, f"{where}.{name}", "unsupported_parameter")
        if is_duplex and self.overlap_policy not in ("listen_only", "barge_in_on_speech"):
            message = "`overlap_policy` must be listen_only or barge_in_on_speech."
            raise InvalidRequest(message, f"{where}.overlap_policy")
        if is_duplex:
            service.check_prompt_size(f"{where}.initial_user_text", chars=len(self.initial_user_text))
            self.window(service.info.max_model_len, may_forget=False)

    def window(self, context: int, may_forget: bool) -> Window:
        mode = self.sliding_window_mode or ("basic" if may_forget else "off")
        high, low = self.basic_window_high_tokens, self.basic_window_low_tokens
        high = min(Window.high_tokens, context // 2) if high is None else high
        low = min(Window.low_tokens, 3 * high // 4) if low is None else low
        sizes = high, low, self.context_max_units, self.context_previous_max_tokens
        if (
            mode not in ("off", "basic", "context")
            or min(sizes) < 1
            or low >= high
            or (mode == "basic" and high >= context)
        ):
            raise InvalidRequest(
                "`sliding_window_mode` must be off, basic or context, its sizes positive, and the low mark "
                f"under the high one, which must be under the context's {context} tokens.",
                "session.extra_body",
                "invalid_sliding_window_config",
            )
        return Window(mode, *sizes)  # type: ignore[arg-type]
