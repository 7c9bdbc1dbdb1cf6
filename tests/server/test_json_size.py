"""JSON that would hold up the event loop is refused unparsed, and text is not mistaken for it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from antiphon.protocol.errors import LimitExceeded
from antiphon.server.schemas import json_size
from antiphon.server.schemas.fields import read_json_body
from tests.realtime.line import Line
from tests.server.served import refusal

NESTED = "[" + ",".join(["[" * 150 + "]" * 150] * 50_000) + "]"
TEXTS = st.text('"\\,[{a', max_size=8)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12)


def objects_in(value):
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return 1 + sum(map(objects_in, inner))


@given(VALUES, st.integers(1, 9))
def test_the_count_is_exact_wherever_the_pieces_end(value, piece_bytes):
    body, count = json.dumps(value).encode(), objects_in(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_PIECE_BYTES", piece_bytes)
        patch.setattr(json_size, "MAX_JSON_OBJECTS", count)
        assert read_json_body(body) == value
        patch.setattr(json_size, "MAX_JSON_OBJECTS", count - 1)
        with pytest.raises(LimitExceeded):
            read_json_body(body)


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [
        (b"0,", 2_100_000, "values"),
        (b'"a",', 600_000, "strings"),
        (b'"\\n\\n\\n\\n\\n\\n\\n\\n\\n\\n",', 450_000, "backslashes"),
        (b"9" * 4000 + b",", 7000, "outside strings"),
    ],
    ids=["values", "strings", "escapes", "digits"],
)
def test_each_slow_kind_has_a_limit(item, count, words):
    with pytest.raises(LimitExceeded, match=words):
        read_json_body(b"[" + item * count + b"0]")


def test_marks_in_text_do_not_count():
    text = "[{,:" * 3_000_000
    assert read_json_body(json.dumps({"a": text}).encode()) == {"a": text}


def test_nested_arrays_are_refused_on_every_way_in(tiny):
    for path in "chat/completions", "responses", "audio/speech", "realtime/client_secrets":
        error = refusal(tiny.http.post(f"/v1/{path}", content=f'{{"unknown": {NESTED}}}'))
        assert error["code"] == "limit_exceeded"
    form = {"prompt": (None, "a"), "extra_body": (None, NESTED)}
    assert refusal(tiny.http.post("/v1/images/edits", files=form))["param"] == "extra_body"
    assert refusal(tiny.chat(structured_outputs={"json": NESTED}))["code"] == "limit_exceeded"
    with Line(tiny) as line:
        line.socket.send(f'{{"type": "session.update", "unknown": {NESTED}}}')
        assert line.until("error")[-1]["error"]["code"] == "limit_exceeded"
