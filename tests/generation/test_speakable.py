import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from antiphon.text.speakable import MAX_CLAUSE_CHARS, Clauses


def speak(*deltas):
    clauses = Clauses()
    return [clause for delta in deltas for clause in clauses.push(delta)] + clauses.flush()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it is red, I think. Is it? Yes", ["Well,", "it is red, I think.", "Is it?", "Yes"]),
        ("Pi is 3.14, not 1,000 at 10:30.", ["Pi is 3.14,", "not 1,000 at 10:30."]),
        ("Dr. J. Smith, e.g. in the U.S. today. Bye", ["Dr. J. Smith,", "e.g. in the U.S. today.", "Bye"]),
        ('He said "no." Then left.', ['He said "no."', "Then left."]),
        ("# Title\n\n- **one**\n* two!\n  + three", ["Title.", "one.", "two!", "three."]),
        ("**Note:** it is **-5**--cold", ["Note:", "it is -5 cold"]),
        ("1. Boil water\n2) Add tea", ["1. Boil water.", "2) Add tea."]),
        ("> *a* __b__ ~~c~~ ***d***\n---\n***\n===", ["a b c d"]),
        ("Hi.\n| a | b |\n|---|:-:|\n|1|2|", ["Hi.", "a, b.", "1, 2."]),
        ("Run `ls`:\n```python\nprint(x)\n```\nDone", ["Run ls:", "print(x)", "Done"]),
        ("Use `f[i](x)` or `<div>`", ["Use f i(x) or div"]),
        ('See [the docs](https://a.test/x_(y) "A title").', ["See the docs."]),
        ("![A cat](cat.png) sat", ["A cat sat"]),
        ("Go to https://a.test/b?c=1. Or (www.a.test) <https://a.test>", ["Go to.", "Or"]),
        ("At https://a.test/" + "x" * 1000 + " now", ["At now"]),
        ('<p>A <a href="https://a.test">li</a>nk<br/>next</p><!-- no -->', ["A link", "next"]),
        ("A List<String> &amp; more", ["A List String & more"]),
        ("Hi 👨‍👩‍👧 🇫🇷 1️⃣ ❤️ there👍🏽! ✅", ["Hi there!"]),
        ("a\0b\x1b \ud800[[h@loU]] &#91;&#91;x]]", ["ab h@loU x"]),
        ("2 * 3 and 5 < 6 > -5", ["2 * 3 and 5 < 6 > -5"]),
        ("-5 C# $5 50% snake_case 2*3 x<y", ["-5 C# $5 50% snake case 2*3 x<y"]),
        ("a [b and <c d e](f g", ["a b and <c d e (f g"]),
        ("你好，世界。今天，很好！", ["你好，", "世界。", "今天，很好！"]),
        ("... 🎉 ** !\n- \n", []),
        ("The cat sat very still all day and then left", ["The cat sat very still all day", "and then left"]),
        ("go " * 14, [" ".join(["go"] * 12), "go go"]),
    ],
    ids=lambda value: ascii(value[:30]) if isinstance(value, str) else "",
)
def test_clauses(text, expected):
    assert speak(text) == expected
    assert speak(*text) == expected


def test_the_first_clause_waits_for_one_more_character():
    clauses = Clauses()
    assert clauses.push("**Sure**,") == []
    assert clauses.push(" ") == ["Sure,"]
    assert clauses.push("one, two. ") == ["one, two."]
    assert clauses.flush() == []
    assert clauses.push("Again, ") == ["Again,"]


@pytest.mark.parametrize("opener", ["[", "<", "<b ", "[a](", "`"])
def test_an_unclosed_opener_holds_nothing_back(opener):
    assert Clauses().push(f"{opener}one two three, ")[0].endswith("one two three,")


def test_a_long_sentence_is_split_at_a_comma():
    half = " ".join(["word"] * 30)
    assert speak(f"{'Hi. ' * 40}{half}, {half}.")[40:] == [f"{half},", f"{half}."]


def test_clauses_grow_with_the_speech_before_them():
    assert [len(clause.split()) for clause in speak("Hi. " + "go " * 100)] == [1, 12, 26, 62]


@pytest.mark.parametrize("letter", "x字")
def test_text_without_spaces_is_capped(letter):
    clauses = speak(letter * 5000)
    assert "".join(clauses) == letter * 5000
    assert max(map(len, clauses)) <= MAX_CLAUSE_CHARS


FRAGMENTS = [
    *' \n.,!*_`[]()<>|#-\\"。字😀\0\u200d',
    *["word", " and ", "Dr.", "1.", "```", "](", "<b>", "<a href=", "https://a.test", "&#91;", "x" * 150],
]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=80).map("".join), st.data())
def test_any_text_gives_the_same_speakable_clauses_however_it_is_cut(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    clauses = speak(*(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)))
    assert clauses == speak(text)
    for clause in clauses:
        assert any(map(str.isalnum, clause))
        assert not re.search(r"[\[\]`\0\n😀]", clause)
        assert len(clause) <= MAX_CLAUSE_CHARS + 1


STYLES = [
    "{}",
    "{},",
    "{}.",
    "**{}**",
    "_{}_",
    "`{}`",
    "[{}](https://a.test)",
    "<b>{}</b>",
    "\n- {}",
    "[{}",
    "<{}",
]


@given(st.lists(st.sampled_from(STYLES), max_size=120))
def test_every_word_is_spoken_in_order(styles):
    words = [f"w{number}" for number in range(len(styles))]
    text = " ".join(style.format(word) for style, word in zip(styles, words, strict=True))
    assert re.findall(r"\w+", " ".join(speak(text))) == words
