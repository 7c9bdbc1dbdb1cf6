"""Which words a truncation keeps."""

import pytest

from antiphon.server.realtime.timeline import Timeline
from antiphon.text.speakable import Clauses, written_length

TEXT = "One two six. Ten men ran far."


def spoken(*marks):
    timeline = Timeline()
    for seconds, chars in marks:
        timeline.mark(seconds, chars)
        timeline.seconds = seconds
    return timeline


@pytest.mark.parametrize(
    ("seconds", "kept"),
    [
        (0, ""),
        (0.05, ""),
        (0.25, "One"),
        (0.95, "One two six."),
        (1, "One two six."),
        (2.6, TEXT[:20]),
        (5, TEXT),
    ],
)
def test_words_share_their_own_sentences_time(seconds, kept):
    assert spoken((1, 12), (5, 17)).cut(TEXT, seconds) == kept


def test_text_that_was_never_spoken_goes():
    assert spoken((1, 12)).cut(TEXT, 1) == "One two six."


def test_with_no_marks_an_unfinished_answer_goes_at_an_ordinary_pace():
    for text, unit, least, most in (
        ("many small words " * 20, str.split, 10, 14),
        ("你好世界" * 20, list, 14, 20),
    ):
        timeline = Timeline()
        timeline.seconds = 4
        assert least <= len(unit(timeline.cut(text, 4))) <= most


def test_clauses_are_traced_back_to_the_text_as_written():
    unsaid, pieces, clauses = "", [], Clauses()
    expected = [
        "## A **title**",
        "\n\nSee [this](https://a.example/b) now.",
        ' "Really?"',
        "\n- 你好。",
        "世界！",
    ]
    for char in "".join(expected) + "\n":
        unsaid += char
        for clause in clauses.push(char):
            end = written_length(clause, unsaid)
            pieces.append(unsaid[:end])
            unsaid = unsaid[end:]
    assert pieces == expected
