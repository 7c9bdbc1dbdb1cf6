"""What the model wrote for one piece of a recording."""

from dataclasses import dataclass, replace
from itertools import groupby

from antiphon.models.whisper.pieces import Piece
from antiphon.models.whisper.tokens import SECONDS_A_TIMESTAMP
from antiphon.plugin import INPUT_RATE, LANGUAGES, Segment, Tokenizer


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    language: str
    mean_logprob: float
    no_speech_probability: float
    ended: bool

    @property
    def is_silence(self) -> bool:
        """A cough comes out as a few unsure words, such as "Thank you", so those need less doubt."""
        return self.no_speech_probability > (0.3 if len(self.tokens) <= 8 else 0.6) and self.mean_logprob < -1

    @property
    def is_looping(self) -> bool:
        triples = list(zip(self.tokens, self.tokens[1:], self.tokens[2:], strict=False))
        repeats = len(set(triples)) < 0.85 * len(triples)
        return repeats or not self.ended

    def segments(self, piece: Piece, first_timestamp: int, tokenizer: Tokenizer) -> list[Segment]:
        """Text runs from the time before it to the time after it, or else to the piece's ends."""
        zero, offset, limit = first_timestamp, piece.start / INPUT_RATE, piece.end / INPUT_RATE
        runs = [list(run) for _, run in groupby(self.tokens, lambda token: token >= zero)]
        language = LANGUAGES.get(self.language, self.language)

        def seconds(timestamp: int) -> float:
            return round(min(offset + (timestamp - zero) * SECONDS_A_TIMESTAMP, limit), 3)

        segments = []
        for index, run in enumerate(runs):
            if (
                run[0] < zero
                and (text := b"".join(map(tokenizer.piece, run)).decode(errors="ignore")).strip()
            ):
                start = seconds(runs[index - 1][-1] if index else zero)
                end = seconds(runs[index + 1][0]) if index + 1 < len(runs) else round(limit, 3)
                scores = self.mean_logprob, self.no_speech_probability
                segments.append(Segment(start, end, text, tuple(run), language, *scores))
        if segments and not self.ended:
            segments[-1] = replace(segments[-1], is_cut=True)
        return segments
