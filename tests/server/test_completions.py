import pytest

from tests.server.served import checked, events, refusal, token


def complete(served, prompt, **fields):
    return served.client.completions.create(model="tiny", prompt=prompt, **fields)


def test_sixteen_tokens_by_default(tiny):
    reply = checked(complete(tiny, "Hi", logit_bias={token("a"): 100}))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a" * 16, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 16)


def test_every_form_of_prompt_gives_the_same_answers(tiny):
    def texts(prompt, **fields):
        return [choice.text for choice in checked(complete(tiny, prompt, temperature=0, **fields)).choices]

    (one,), (two,) = texts("one"), texts("22")
    ids = [list(map(token, "one")), list(map(token, "22"))]
    assert one != two
    assert texts(["one", "22"]) == texts(ids) == [one, two]
    assert texts(ids[1]) == [two]
    assert texts(ids, n=2, echo=True) == ["one" + one] * 2 + ["22" + two] * 2


def test_a_streamed_batch_equals_the_whole(tiny):
    body = {"prompt": ["one", "three"], "n": 2, "seed": 3, "echo": True, "return_token_ids": True}
    whole = tiny.http.post("/v1/completions", json=body | {"cache_salt": "cold"}).json()
    streamed = body | {"cache_salt": "cold too", "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = events(tiny.http.post("/v1/completions", json=streamed))
    assert (usage["usage"], done) == (whole["usage"], "[DONE]")
    for choice in whole["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [each for piece in own for each in piece["token_ids"]] == choice["token_ids"]
        assert own[0]["prompt_token_ids"] == choice["prompt_token_ids"]
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + [
            choice["finish_reason"]
        ]


def test_echo_scores_a_prompt_as_generation_did(tiny):
    letters = {token(letter): 50 for letter in "abcdefgh"}
    (made,) = checked(complete(tiny, "Hi", logprobs=1, seed=0, logit_bias=letters)).choices
    (scored,) = complete(tiny, "Hi" + made.text, echo=True, max_tokens=0, logprobs=1).choices
    assert scored.text == "".join(scored.logprobs.tokens) == "Hi" + made.text
    assert scored.logprobs.token_logprobs[0] is None
    assert scored.logprobs.token_logprobs[2:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-3)


def test_offsets_count_characters(tiny):
    (choice,) = complete(tiny, "aé中b", echo=True, max_tokens=0, logprobs=0).choices
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 2, 2, 3]


@pytest.mark.parametrize("prompt", ["", [], [[]], ["ok", ""], [270], [-1], [2**70], ["a"] * 129, [None] * 9])
@pytest.mark.parametrize("stream", [False, True])
def test_bad_prompts(tiny, prompt, stream):
    error = refusal(tiny.http.post("/v1/completions", json={"prompt": prompt, "stream": stream}))
    assert error["param"].partition(".")[0] == "prompt"
