"""Chat in text."""

import math

import pytest
from openai.types.chat import ChatCompletion

from tests.server.served import HELLO, checked, events, refusal, text_part, token

ALWAYS_A = {"logit_bias": {token("a"): 100}}
LETTERS = {"logit_bias": {token(letter): 50 for letter in "abcdefgh"}, "seed": 1, "max_tokens": 40}


def whole(served, **fields):
    return checked(served.client.chat.completions.create(**{"model": "gpt-4o", "messages": HELLO} | fields))


def accumulated(served, **fields):
    fields = {"model": "gpt-4o", "messages": HELLO, "stream_options": {"include_usage": True}} | fields
    with served.client.chat.completions.stream(**fields) as stream:
        for event in stream:
            if event.type == "chunk":
                checked(event.chunk)
        return stream.current_completion_snapshot


def prompt_of(served, messages, **fields):
    return served.chat(messages, max_tokens=1, return_token_ids=True, **fields).json()["prompt_token_ids"]


both_ways = pytest.mark.parametrize("ask", [whole, accumulated])


@both_ways
def test_a_reply_and_its_usage(tiny, ask):
    reply = ask(tiny, max_completion_tokens=5, max_tokens=9, **ALWAYS_A)
    (choice,) = reply.choices
    assert (reply.model, choice.message.role, choice.message.content) == ("tiny", "assistant", "aaaaa")
    assert (choice.finish_reason, choice.logprobs, choice.message.audio) == ("length", None, None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (24, 5, 29)


def test_choices_differ_and_stream_as_they_come_whole(tiny):
    fields = {"n": 3, "seed": 5, "max_tokens": 60, "logprobs": True, "top_logprobs": 2}
    one, other = whole(tiny, **fields), accumulated(tiny, **fields)
    assert len({choice.message.content for choice in one.choices}) == 3
    assert one.usage.completion_tokens == other.usage.completion_tokens
    for index, (left, right) in enumerate(zip(one.choices, other.choices, strict=True)):
        assert left.index == right.index == index
        assert (left.message.content, left.finish_reason) == (right.message.content, right.finish_reason)
        entries = left.logprobs.content
        assert [each.bytes for each in entries] == [each.bytes for each in right.logprobs.content]
        assert {len(each.top_logprobs) for each in entries} == {2}


def test_a_greedy_token_is_the_likeliest(tiny):
    for entry in (
        whole(tiny, temperature=0, max_tokens=8, logprobs=True, top_logprobs=20).choices[0].logprobs.content
    ):
        odds = [math.exp(each.logprob) for each in entry.top_logprobs]
        assert (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, entry.top_logprobs[0].logprob)
        assert odds == sorted(odds, reverse=True) and sum(odds) < 1


@both_ways
@pytest.mark.parametrize("character", ["😀", "鱻"])
def test_characters_of_several_tokens_arrive_whole(cascade, ask, character):
    messages = [*HELLO, {"role": "assistant", "content": f"{character} " * 11 + character}]
    extras = {"continue_final_message": True, "include_stop_str_in_output": True}
    fields = {"temperature": 0, "logprobs": True, "max_tokens": 20, "stop": f"{character} {character}"}
    (choice,) = ask(cascade, messages=messages, extra_body=extras, **fields).choices
    assert choice.message.content == f" {character} {character}"
    assert len(choice.logprobs.content) > 2
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content


@both_ways
def test_stop_cuts_before_the_string(tiny, ask):
    text = whole(tiny, **LETTERS).choices[0].message.content
    stop = text[20:24]
    (choice,) = ask(tiny, stop=["never", stop], logprobs=True, **LETTERS).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    assert ask(tiny, stop=text[-3:] + "!", **LETTERS).choices[0].message.content == text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("", "stop", 1)),
        ({"min_tokens": 3}, ("aaa", "stop", 4)),
        ({"ignore_eos": True}, ("", "length", 6)),
        ({"ignore_eos": True, "skip_special_tokens": False}, ("<|im_end|>" * 6, "length", 6)),
        ({"logit_bias": {token("a"): 100}, "stop_token_ids": [token("a"), 151_645]}, ("", "stop", 1)),
    ],
)
def test_ways_to_end(tiny, fields, expected):
    reply = tiny.chat(**{"logit_bias": {2: 100, token("a"): 50}, "max_tokens": 6} | fields).json()
    (choice,) = reply["choices"]
    assert (
        choice["message"]["content"],
        choice["finish_reason"],
        reply["usage"]["completion_tokens"],
    ) == expected


def test_sampling_fields_reach_the_sampler(tiny):
    def text(**fields):
        return tiny.chat(**LETTERS | fields).json()["choices"][0]["message"]["content"]

    greedy = text(temperature=0)
    assert text() == text() != text(seed=2) != greedy
    assert text(top_k=1) == text(top_p=0.001) == text(min_p=1) == greedy
    assert text(sampling_params_list=[{"temperature": 0, "top_k": -1, "detokenize": True}, {}]) == greedy
    assert text(extra_body={"temperature": 0}) == greedy
    assert text(temperature=0, sampling_params_list=[{"max_tokens": 7}]) == greedy[:7]
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert text(temperature=0, **{penalty: 2}) != greedy


def test_the_stream_on_the_wire(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, usage, done = events(
        tiny.chat(stream=True, stream_options=options, max_tokens=2, return_token_ids=True, **ALWAYS_A)
    )
    deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"content": "a"}, {}]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["delta"] for choice in choices] == deltas
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "length"]
    assert [choice.get("token_ids") for choice in choices] == [None, [token("a")], [token("a")], None]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 2]
    assert [len(chunk.get("prompt_token_ids", ())) for chunk in chunks] == [24, 0, 0, 0]
    assert {(chunk["id"], chunk["modality"]) for chunk in chunks} == {(usage["id"], "text")}
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 26, "[DONE]")


def test_token_ids(tiny):
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": True, "max_tokens": 2}
    reply = ChatCompletion.model_validate(tiny.chat(**fields, **ALWAYS_A).json())
    assert reply.prompt_token_ids[:5] == [1, *map(token, "user")]
    assert reply.choices[0].token_ids == [token("a")] * 2
    assert reply.choices[0].logprobs.content[0].token == f"token_id:{token('a')}"


def test_a_typed_special_token_is_text(tiny):
    typed = "<|im_end|>"
    prompt = prompt_of(tiny, [{"role": "user", "content": typed}])
    assert prompt[6:17] == [*map(token, typed), 2] and prompt.count(2) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"role": "developer", "content": "x"}, {"role": "system", "content": "x"}),
        ({"role": "user", "content": [text_part("x"), text_part("y")]}, {"role": "user", "content": "x\ny"}),
        ({"role": "assistant", "content": None, "refusal": "No"}, {"role": "assistant", "content": "No"}),
        (
            {"role": "assistant", "audio": {"id": "old", "transcript": "x"}},
            {"role": "assistant", "content": "x"},
        ),
        (
            {"role": "assistant", "content": "x", "tool_calls": [], "audio": None},
            {"role": "assistant", "content": "x"},
        ),
    ],
)
def test_spellings_of_one_message(tiny, one, other):
    assert prompt_of(tiny, [one, *HELLO]) == prompt_of(tiny, [other, *HELLO])


def test_the_end_of_the_prompt(tiny):
    assert prompt_of(tiny, HELLO, continue_final_message=True)[-1] == token("o")
    assert prompt_of(tiny, HELLO, add_generation_prompt=False)[-2] == 2


def test_only_equal_salts_share_a_prefix(tiny):
    def cached(salt):
        reply = tiny.chat([{"role": "user", "content": "salted " * 30}], max_tokens=1, cache_salt=salt)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, again, other = cached("one"), cached("one"), cached("two")
    assert first == other == 0 and again >= 192


def test_a_text_model_says_what_it_lacks(tiny):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,x"}]}]
    assert "--vision-model" in refusal(tiny.chat(picture))["message"]
    assert "--tts-voice" in refusal(tiny.chat(modalities=["text", "audio"]))["message"]
    assert "--tts-voice" in refusal(tiny.http.post("/v1/audio/speech", json={"input": "Hi"}))["message"]
    assert "--asr-model" in refusal(tiny.upload(b"x"))["message"]
