"""Compares the words of a text with those of a transcript."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product

from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from antiphon.text.speakable import Clauses

_JOINS = ((1, 1), (1, 2), (2, 1))  # "sunlight" is "sun light".


def spoken_words(text: str, spellings: dict[str, str]) -> list[str]:
    """What a voice should say, with one spelling for each word and number."""
    clauses = Clauses()
    plain = " ".join(clauses.push(text) + clauses.flush()).replace("’", "'").replace("&", " and ")
    # The normaliser would drop whatever stands in brackets.
    words = EnglishTextNormalizer(spellings)(re.sub(r"[()<>\[\]]", " ", plain)).split()
    return [word for word in words if any(map(str.isalnum, word))]


@dataclass(frozen=True)
class Comparison:
    similarity: float
    unheard: list[str]  # The text after the last word that both have
    surplus: list[str]  # The transcript after it

    @property
    def ending_fault(self) -> str:
        unheard, surplus = " ".join(self.unheard), " ".join(self.surplus)
        if len(self.surplus) > len(self.unheard):
            return f'extra speech: "{surplus}"' + (f' in place of "{unheard}"' if unheard else "")
        if len(self.surplus) < len(self.unheard) or (unheard and not self._last_word_is_close):
            return f'missing end: "{unheard}"' + (f' was heard as "{surplus}"' if surplus else "")
        return ""

    @property
    def _last_word_is_close(self) -> bool:
        """Whisper cannot tell "sea" from "see". A number, though, may have lost its last word."""
        said, heard = self.unheard[-1], self.surplus[-1]
        return said.isalpha() and SequenceMatcher(None, said, heard).ratio() > 0.5


def compare(said: list[str], heard: list[str]) -> Comparison:
    """By longest common subsequence, as difflib pairs the wrong copies when a text repeats itself."""
    shared = [[0] * (len(heard) + 1) for _ in range(len(said) + 1)]  # Words of both prefixes that pair up
    for i, j in product(range(1, len(said) + 1), range(1, len(heard) + 1)):
        pairings = (
            shared[i - a][j - b] + a + b
            for a, b in _JOINS
            if a <= i and b <= j and "".join(said[i - a : i]) == "".join(heard[j - b : j])
        )
        shared[i][j] = max(shared[i - 1][j], shared[i][j - 1], *pairings)
    total = shared[-1][-1]
    said_end, heard_end = [row[-1] for row in shared].index(total), shared[-1].index(total)
    return Comparison(total / max(1, len(said) + len(heard)), said[said_end:], heard[heard_end:])
