import pytest

from antiphon.text.turn_ends import is_backchannel, is_unfinished, punctuates


@pytest.mark.parametrize(
    "transcript",
    [
        "I would like to book a table for.",
        "What time is it? I need to get to.",
        "Should I take the bus or?",
        "I would like to book a table 4.",
        "My name is.",
        "The problem is that.",
        "It makes a noise when.",
        "I was wondering...",
        "how many people live",
        "Well, I’m",
        "我想订一张，",
    ],
)
def test_a_fragment_is_unfinished(transcript):
    assert is_unfinished(transcript)


@pytest.mark.parametrize(
    "transcript",
    [
        "What is it made of?",
        "A table for 4.",
        "Turn it off.",
        "Yes, it is.",
        "I'd like that.",
        "Neither did I.",
        'He said "that is all."',
        "Margaret Wilson",
        "A.",
        "4729",
        "砸自己的脚",
        "...",
        "",
    ],
)
def test_a_sentence_a_name_or_a_number_is_finished(transcript):
    assert not is_unfinished(transcript)


def test_a_missing_full_stop_means_nothing_from_a_recogniser_that_writes_none():
    assert punctuates([])
    assert punctuates(["25", "how many people", "That is all."])
    assert not punctuates(["TURN ON THE LIGHTS"])
    assert not is_unfinished("TURN THEM OFF AGAIN", is_punctuated=False)
    assert is_unfinished("TURN OFF THE", is_punctuated=False)


def test_a_backchannel_has_no_other_word_in_it():
    assert all(map(is_backchannel, ["Mm-hmm.", "Uh-huh", "Oh, I see.", "[coughs]", "嗯嗯", ""]))
    assert not any(map(is_backchannel, ["Stop", "No.", "Okay, stop.", "Yes.", "Uh-uh.", "Huh?", "I", "停"]))
