"""A known field is honoured, refused or a hint, and no body gives a 500."""

import inspect
import json

import openai
import pytest

from tests.server.served import HELLO, refusal, text_part

ROUTES = {
    "chat.completions": {"model": "tiny", "messages": HELLO, "max_tokens": 1},
    "completions": {"model": "tiny", "prompt": "Hi", "max_tokens": 1},
    "audio.speech": {"model": "tts-1", "input": "Hi", "voice": "alloy"},
    "audio.transcriptions": {"model": "whisper-1", "file": b"x"},
    "audio.translations": {"model": "whisper-1", "file": b"x"},
}
SAMPLING = """frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop stream
stream_options temperature top_p"""
HONOURED = {  # Each has a test of its effect in another file.
    "chat.completions": f"""{SAMPLING} model messages audio modalities max_completion_tokens top_logprobs
    tools parallel_tool_calls response_format""",
    "completions": f"{SAMPLING} model prompt echo",
    "audio.speech": "model input voice response_format speed stream_format instructions",
    "audio.transcriptions": """model file language prompt response_format stream temperature languages
    keywords chunking_strategy timestamp_granularities""",
    "audio.translations": "model file prompt response_format temperature",
}
HINTS = {
    "user": "u",
    "safety_identifier": "u",
    "prompt_cache_key": "k",
    "metadata": {"a": "b"},
    "prediction": {"type": "content", "content": "x"},
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "high",
    "service_tier": "priority",
    "verbosity": "low",
}
REFUSED = {
    "function_call": {"name": "f"},
    "functions": [{"name": "f"}],
    "tool_choice": "required",
    "moderation": {"model": "m"},
    "store": True,
    "web_search_options": {},
    "best_of": 2,
    "suffix": "x",
    "include": ["logprobs"],
    "known_speaker_names": ["x"],
    "known_speaker_references": ["x"],
}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    1e300,
    2**70,
    -(2**70),
    "",
    "x",
    "\0",
    [],
    [None],
    [[]],
    [-1],
    ["x"],
    [{}],
    {},
    {"x": []},
    {"-1": 1},
]
EXTRAS = """top_k min_p repetition_penalty min_tokens ignore_eos stop_token_ids sampling_params_list
cache_salt chat_template_kwargs mm_processor_kwargs language voice speaker continue_final_message
extra_body structured_outputs thinking_token_budget include_reasoning"""


def sdk_method(client, route):
    for name in route.split("."):
        client = getattr(client, name)
    names = inspect.signature(client.create).parameters
    return client.create, [name for name in names if not name.startswith(("extra_", "timeout"))]


@pytest.mark.parametrize("route", ROUTES)
def test_every_parameter_of_the_sdk_is_accounted_for(tiny, route):
    create, names = sdk_method(tiny.client, route)
    for name in sorted(set(names) - set(HONOURED[route].split())):
        if name in HINTS:
            assert create(**ROUTES[route], **{name: HINTS[name]}).usage.completion_tokens == 1
            continue
        with pytest.raises(openai.BadRequestError) as caught:
            create(**ROUTES[route], **{name: REFUSED[name]})
        assert caught.value.param.partition(".")[0] == name


def test_values_that_ask_for_nothing_are_accepted(tiny):
    idle = {"tools": [], "tool_choice": "auto", "store": False, "response_format": {"type": "text"}}
    nulls = {
        "stop": None,
        "stream_options": {"include_usage": None},
        "n": None,
        "mm_processor_kwargs": {"x": None},
    }
    reply = tiny.chat(
        max_tokens=1, service_tier="auto", reasoning_effort="none", unheard_of=1, **idle, **nulls
    )
    assert reply.json()["usage"]["completion_tokens"] == 1


def test_hints_leave_the_answer_as_it_was(tiny):
    def answer(**fields):
        body = {"input": "Hi", "temperature": 0, "max_output_tokens": 8, **fields}
        return tiny.http.post("/v1/responses", json=body).raise_for_status().json()["output"][0]["content"]

    nested = {"reasoning": {"effort": "low", "summary": "detailed"}, "text": {"verbosity": "high"}}
    assert answer(**HINTS, **nested, stream_options={"include_obfuscation": True}) == answer()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": 5}, "stop"),
        ({"stop": ["a", 5]}, "stop.1"),
        ({"logit_bias": {"270": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["video"]}, "modalities.0"),
        ({"modalities": ["image"]}, "modalities"),
        ({"think": True}, "think"),
        ({"audio": {"voice": {}}}, "audio.voice.id"),
        ({"audio": {"format": "midi"}}, "audio.format"),
        ({"cache_salt": "a" * 1025}, "cache_salt"),
        ({"language": "a" * 1025}, "language"),
        ({"model": "a" * 1025}, "model"),
        ({"mm_processor_kwargs": {"fps": 2}}, "mm_processor_kwargs.fps"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"extra_body": {"guided_json": {"type": "object"}}}, "guided_json"),
        ({"sampling_params_list": [{}, {"temperature": 1}]}, "sampling_params_list"),
        ({"sampling_params_list": [{"bad_words": ["x"]}]}, "sampling_params_list.0.bad_words"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages.0.role"),
        ({"messages": [HELLO[0] | {"tool_call_id": "a"}]}, "messages.0.tool_call_id"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages.0.tool_calls.0.function"),
        ({"tools": [{"type": "custom"}]}, "tools.0"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools.0.function.name"),
        ({"tools": [{"function": {"name": "f"}}] * 2}, "tools.1"),
        ({"tools": [{"function": {"name": f"f{index}"}} for index in range(129)]}, "tools"),
        ({"tools": [{"name": "f"}], "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a" * 256_001}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        (
            {"sampling_params_list": [{"structured_outputs": {"regex": "a"}}]},
            "sampling_params_list.0.structured_outputs",
        ),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "assistant", "audio": {"id": "gone"}}]}, "messages.0.audio.id"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages.0.content.0.type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages.0.content.0.image_url.url",
        ),
    ],
)
def test_a_refusal_names_its_field(tiny, fields, param):
    error = refusal(tiny.chat(**fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def failures(served, path, bodies):
    replies = ((body, served.http.post(path, json=body)) for body in bodies)
    return [
        (body, reply.text)
        for body, reply in replies
        if reply.status_code >= 500 or "server_error" in reply.text
    ]


@pytest.mark.parametrize("route", ["chat.completions", "completions"])
def test_no_value_of_any_field_gives_a_500(tiny, route):
    names = [*sdk_method(tiny.client, route)[1], *EXTRAS.split()]
    base = ROUTES[route] | {"logit_bias": {2: 100}}  # So that answers end at once
    bodies = [base | {name: value} for name in names for value in ODD_VALUES]
    bodies += [
        base | {"sampling_params_list": [{name: value}]} for name in SAMPLING.split() for value in ODD_VALUES
    ]
    assert failures(tiny, "/v1/" + route.replace(".", "/"), bodies) == []


def test_no_message_gives_a_500(cascade):
    kinds = ["text", "refusal", "image_url", "audio_url", "video_url", "input_audio"]
    values = [
        *ODD_VALUES,
        {"url": "data:,"},
        {"url": "http://"},
        {"data": "", "format": "pcm16"},
        {"data": "é"},
    ]
    parts = [*ODD_VALUES, *({"type": kind, kind: value} for kind in kinds for value in values)]
    messages = [*ODD_VALUES, *({"role": "user", "content": [part]} for part in parts)]
    messages += [
        HELLO[0] | {name: value} for name in ("role", "content", "name", "audio") for value in ODD_VALUES
    ]
    bodies = [{"messages": [message], "max_tokens": 1} for message in messages]
    assert failures(cascade, "/v1/chat/completions", bodies) == []


def test_no_field_of_the_audio_routes_gives_a_500(cascade):
    names = ["input", "voice", "speaker", "speed", "sample_rate", "seed", "response_format"]
    bodies = [{"input": "a", name: value} for name in names for value in ODD_VALUES]
    assert failures(cascade, "/v1/audio/speech", bodies) == []
    file = cascade.say("Hello.")
    for name in ("temperature", "seed", "language", "prompt", "stream", "timestamp_granularities[]"):
        for value in ("-1", "nan", "9" * 30, "<|endoftext|>\0"):
            assert cascade.upload(file, **{name: value}).status_code in (200, 400)


@pytest.mark.parametrize("route", ROUTES)
def test_malformed_bodies(tiny, route):
    part = b'--b\r\nContent-Disposition: form-data; name="file"'
    bodies = [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe{\0}\0",
        b"[" * 100_000,
        b'{"seed": NaN}',
        b"9" * 9000,
        part,
    ]
    bodies += [
        b'{"prompt": "\\ud800"}',
        part + b"\r\n\r\nx\r\n--b--",
        b"--b\r\nbad header\r\n\r\n",
        b"--b\r\n\r\n\r\n--b--",
    ]
    multipart = "multipart/form-data"
    for kind in (
        "application/json",
        "application/x-www-form-urlencoded",
        multipart,
        f"{multipart}; boundary=b",
        f"{multipart}; boundary=b; charset=x",
    ):
        for body in bodies:
            refusal(
                tiny.http.post("/v1/" + route.replace(".", "/"), content=body, headers={"Content-Type": kind})
            )


def test_json_as_editors_and_curl_send_it(tiny):
    body = json.dumps(
        {"messages": [{"role": "user", "content": [text_part("é")]}], "max_tokens": "2", "ignore_eos": True},
        indent=1,
    )
    content = body.replace("\n", "\r\n").encode("utf-8-sig")
    reply = tiny.http.post(
        "/v1/chat/completions", content=content, headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert reply.json()["usage"]["total_tokens"] == 21 + 2
