"""What a request produces. `Started` comes first, once nothing is left that could refuse it."""

from dataclasses import dataclass, field
from typing import Literal

from antiphon.protocol.duplex import Reaction
from antiphon.protocol.parts import Pixels, Samples

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Logprob:
    token_id: int
    piece: bytes
    logprob: float | None  # None for a prompt's first token
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Started:
    prompt_token_ids: tuple[int, ...] = ()
    picture_tokens: int = 0  # Of a request for a picture: how many of those stand for pictures given


@dataclass(frozen=True)
class Echo:
    text: str
    logprobs: tuple[Logprob, ...]


@dataclass(frozen=True)
class CallDelta:
    """More of a function call. A call's first delta has its name, and it ends before the next begins."""

    index: int
    name: str | None
    arguments: str  # Joined, these are JSON, unless the call was cut short or went wrong.


@dataclass(frozen=True)
class TextDelta:
    """One sampled token, and what it released: `reasoning`, then the answer's `text`, then `calls`."""

    choice: int
    token_id: int
    text: str
    logprobs: tuple[Logprob, ...]
    returned_ids: tuple[int, ...] = ()  # Tokens that spell `text`, less any call that it only shows
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    spoken: str | None = field(default=None, compare=False)  # What a voice may say, if that is not `text`


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    text: str


@dataclass(frozen=True, eq=False)
class AudioDelta:
    choice: int
    samples: Samples
    rate: int
    says: str | None = None  # The answer's text that this sound completes, if the model knows
    words: tuple[Word, ...] = ()  # Timed from the start of these samples


@dataclass(frozen=True)
class Progress:
    """A picture has had `done` of its `steps` updates."""

    choice: int
    done: int
    steps: int


@dataclass(frozen=True, eq=False)
class Drawn:
    choice: int
    pixels: Pixels
    is_preview: bool = False


@dataclass(frozen=True)
class Finished:
    """The end of one choice, after its last text, audio and picture."""

    choice: int
    reason: FinishReason
    cached_tokens: int = 0
    speech_was_stopped: bool = False  # Short of its text. The reason is then "length".
    reasoning_tokens: int = 0
    queued_seconds: float = field(default=0.0, compare=False)
    # Another server tells its counts only now. These add to what `Started` and the deltas showed.
    unseen_prompt_tokens: int = 0
    unseen_tokens: int = 0


@dataclass(frozen=True)
class Segment:
    """A stretch of transcript. Its text keeps any leading space, so that segments join as they are."""

    start: float
    end: float
    text: str
    token_ids: tuple[int, ...] = ()
    language: str = ""  # Empty if the model does not say
    mean_logprob: float = 0.0
    no_speech_probability: float | None = None
    is_cut: bool = False  # The model never came to its end, so words may be missing.
    words: tuple[Word, ...] = ()  # Timed from the start of the recording


Event = Started | Echo | TextDelta | AudioDelta | Progress | Drawn | Finished | Segment | Reaction
