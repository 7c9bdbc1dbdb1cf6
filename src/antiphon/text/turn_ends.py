"""What a transcript says about its turn: whether there is more to come, and whether it is one at all."""

import math
import re
from collections.abc import Iterable

from antiphon.protocol.events import Logprob, Segment


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[^\W_]+(?:'\w+)?")
_SENTENCE_END = re.compile(r"[.?!。？！؟।]")
_TRAILS_OFF = ("...", "…", ",", "-", "—", ":", ";", "，", "、", "،")
_SHORTEST_SENTENCE = 3  # Words. A name or a number often has no full stop, and an LLM expects more of it.
_CLOSING_TOKEN = re.compile(rb"\s*[.?!\n]|<.+>")
LEAST_CHANCE = 0.01  # Of a closing token, after a sentence that is whole

# Recognisers close most fragments with a full stop, so in English the last word counts too.
_NEVER_LAST = _set(
    """a an the my your our their its every very and or but nor because if whether than although unless
    i'm i'd i'll i've we're we'd we'll you're they're it's that's there's what's um uh er erm"""
)
# These need an object, which "what" or "who" may have supplied: "What is it made of?"
_NEED_OBJECT = _set(
    """of for to with from at by about into between since until without as like
    need want get find give send tell take make bring buy recommend"""
)
_MISHEARD = _set("4 four 2 two")  # What recognisers make of a last "for" or "to"
_OBJECTS = _set("what what's who who's whom which where where's how anything something")
_AUXILIARIES = _set("am is are was were be been has have had will would can could should may might must")
_SUBJECTS = _set("i you he she it we they there that")
_OPEN_CLAUSE = _set("when where while i we they he she")

# Hums as recognisers spell them, and the words with which a listener says "go on"
_BACKCHANNEL = re.compile(
    r"[mh]+|u+h*m*|a+h+a*|o+h+|huh|[hm][aeiou]m+a?|a?hem|pf+t|ugh|coughs?|(ha)+|yeah|yay|yep|ok|okay|right|sure"
    r"|[嗯哦啊]+|うん|음|угу|ага|м+|хм+"
)
_OBJECTIONS = _set("stop wait no nope hold sorry what stopp halt nein non não нет стоп")
_UNDERSTOOD = re.compile(r"\b(i see|got it)\b", re.IGNORECASE)


def words_of(transcript: str) -> list[str]:
    return _WORD.findall(transcript.lower().replace("’", "'"))


def has_words(transcript: str) -> bool:
    return bool(_WORD.search(transcript))


def is_doubtful(segments: Iterable[Segment]) -> bool:
    """By Whisper's scores. It writes a word for most hums and coughs, but is seldom sure of it."""
    return all(
        each.no_speech_probability is not None
        and (each.no_speech_probability > 0.3 or each.mean_logprob < -0.9)
        for each in segments
    )


def is_backchannel(transcript: str, is_doubtful: bool = False) -> bool:
    """Also true if there are no words."""
    words = words_of(_UNDERSTOOD.sub("", transcript))
    if is_doubtful:
        return not _OBJECTIONS.intersection(words)
    return all(map(_BACKCHANNEL.fullmatch, words)) and words not in (["huh"], ["uh", "uh"], ["uh", "oh"])


def punctuates(transcripts: Iterable[str]) -> bool:
    """False if these, all by one recogniser, show that it marks no sentence's end."""
    telling = [each for each in transcripts if len(words_of(each)) >= _SHORTEST_SENTENCE]
    return not telling or any(map(_SENTENCE_END.search, telling))


def is_unfinished(transcript: str, is_english: bool = True, is_punctuated: bool = True) -> bool:
    transcript = transcript.rstrip(" \"'”»)")
    *_, sentence = [[], *filter(None, map(words_of, _SENTENCE_END.split(transcript)))]
    if not sentence:
        return False
    lacks_end = is_punctuated and not _SENTENCE_END.match(transcript[-1])
    if transcript.endswith(_TRAILS_OFF) or (lacks_end and len(sentence) >= _SHORTEST_SENTENCE):
        return True
    return is_english and len(sentence) > 1 and _dangles(sentence)


def _dangles(sentence: list[str]) -> bool:
    *_, previous, last = sentence
    if last in _NEED_OBJECT:
        return not _OBJECTS.intersection(sentence)
    if last in _MISHEARD:  # But not "a table for 4"
        return len(sentence) >= _SHORTEST_SENTENCE and not (previous in _NEED_OBJECT or previous.isdigit())
    if last in _AUXILIARIES:  # "Yes, it is."
        return previous not in _SUBJECTS
    if last == "that":  # "I'd like that."
        return previous in ("is", "was", "think", "thought", "so", "and") and not _OBJECTS.intersection(
            sentence
        )
    return last in _NEVER_LAST or (last in _OPEN_CLAUSE and previous not in (*_AUXILIARIES, "do", "did"))


def to_continue(transcript: str) -> str | None:
    """The words without the recogniser's closing mark, or None if they are too few to ask an LLM about."""
    return transcript.rstrip(".?!,- ") if len(words_of(transcript)) >= _SHORTEST_SENTENCE else None


def chance_of_end(next_tokens: Iterable[Logprob]) -> float:
    """That a closing mark, or the end of the message, comes next."""
    return sum(math.exp(each.logprob or 0) for each in next_tokens if _CLOSING_TOKEN.match(each.piece))
