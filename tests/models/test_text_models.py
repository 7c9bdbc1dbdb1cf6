"""Text checkpoints against transformers."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from antiphon.protocol.errors import LimitExceeded, LoadError
from antiphon.protocol.events import Echo, Finished, TextDelta
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import FLOAT32, Served, chat
from tests.tiny import save_text_model

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
STRETCHED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied and biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **STRETCHED,
            }
        },
    ),
    "llama, linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0}},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "qwen2, sharded": ("qwen2", {"max_shard_size": "100KB"}),
    "qwen2, sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}),
    "qwen3 moe": ("qwen3_moe", {"norm_topk_prob": True, **EXPERTS}),
    "qwen3 moe, one dense layer": ("qwen3_moe", {"mlp_only_layers": [0], **EXPERTS}),
}
PROMPT = tuple(3 + index * 37 % 250 for index in range(300))


def greedy(oracle, prompt, count, **options):
    ids = torch.tensor([prompt])
    output = oracle.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def prompt_logprobs(served):
    request = CompletionRequest(prompt=PROMPT, echo=True, sampling=SamplingParams(max_tokens=0, logprobs=0))
    return torch.tensor([each.logprob for each in served.one(request).only(Echo)[0].logprobs[1:]])


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_families(tmp_path, family):
    kind, settings = FAMILIES[family]
    oracle = save_text_model(tmp_path, kind, **settings)
    ids = torch.tensor(PROMPT)
    expected = oracle(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    with Served(tmp_path, **FLOAT32) as served:
        prompts, params = [PROMPT, PROMPT[5:40]], SamplingParams(temperature=0, max_tokens=20)
        replies = served.all([CompletionRequest(prompt=prompt, sampling=params) for prompt in prompts])
        assert [reply.tokens for reply in replies] == [greedy(oracle, prompt, 20) for prompt in prompts]
        torch.testing.assert_close(prompt_logprobs(served), expected, rtol=0, atol=2e-4)
    for flags in (
        {"quantization": "int8"},
        {"quantization": "int8", "kernels": "torch"},
        {"dtype": "bfloat16"},
    ):
        with Served(tmp_path, **flags) as served:
            # Rounding can change an expert, so a few tokens may be far off. A wrong layer moves them all.
            assert (prompt_logprobs(served) - expected).abs().median() < 0.05


def test_a_setting_that_our_decoder_lacks_is_followed_by_transformers(tmp_path):
    rope = {"rope_type": "yarn", "mscale": 3.0, "mscale_all_dim": 0.5, **STRETCHED}
    oracle = save_text_model(tmp_path, "qwen3", rope_parameters=rope)
    request = CompletionRequest(prompt=PROMPT, sampling=SamplingParams(temperature=0, max_tokens=12))
    with Served(tmp_path, **FLOAT32) as served:
        assert served.one(request).tokens == greedy(oracle, PROMPT, 12)
    with pytest.raises(LoadError, match="mscale"):
        Served(tmp_path, model_impl="antiphon")


def test_a_config_in_the_older_spelling_saved_with_a_bom(tmp_path):
    kind, settings = FAMILIES["llama 3"]
    oracle = save_text_model(tmp_path, kind, **settings)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with Served(tmp_path, **FLOAT32) as served:
        reply = served.one(
            CompletionRequest(prompt=PROMPT, sampling=SamplingParams(temperature=0, max_tokens=12))
        )
    assert reply.tokens == greedy(oracle, PROMPT, 12)


@pytest.mark.parametrize("size", ["135M", "360M"])
@pytest.mark.slow
def test_smollm2(published, size):
    folder = published(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    questions = ["What is 1234 + 99? Explain.", "Écris une phrase sur la mer 🌊"]
    with Served(folder, **FLOAT32) as served:
        replies = served.all([chat(question, max_tokens=24) for question in questions])
    for question, reply in zip(questions, replies, strict=True):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )
        assert reply.prompt == prompt["input_ids"]
        assert reply.tokens == greedy(oracle, reply.prompt, 24)
        assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)


def test_a_trained_qwen3_gives_its_reference_outputs_on_int8(golden_or_built, think_cases):
    plain = [
        case
        for case in think_cases.values()
        if case["request"].keys() <= {"messages", "temperature", "max_tokens", "chat_template_kwargs"}
        and all(
            message.keys() == {"role", "content"} and isinstance(message["content"], str)
            for message in case["request"]["messages"]
        )
    ]
    assert len(plain) >= 3
    with Served(golden_or_built("qwen3-think"), reasoning_parser="none") as served:
        for case in plain:
            messages = tuple(
                Message(message["role"], (message["content"],)) for message in case["request"]["messages"]
            )
            arguments = case["request"].get("chat_template_kwargs", {})
            params = SamplingParams(temperature=0, max_tokens=case["request"]["max_tokens"])
            reply = served.one(ChatRequest(messages=messages, template_arguments=arguments, sampling=params))
            assert (reply.prompt, reply.tokens, reply.text) == (
                case["prompt_token_ids"],
                case["output_token_ids"],
                case["raw"],
            )


@pytest.mark.parametrize("family", ["llama", "qwen3 moe"])
def test_a_seeded_request_is_the_same_alone_batched_cached_and_preempted(tmp_path, family):
    save_text_model(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    sampling = {
        "temperature": 1,
        "top_p": 0.9,
        "frequency_penalty": 0.3,
        "max_tokens": 70,
        "ignore_eos": True,
        "logprobs": 2,
    }
    requests = [chat(f"Question {seed}", seed=seed, n=1 + seed % 2, **sampling) for seed in range(6)]

    def by_choice(reply):
        return sorted(reply.only(TextDelta), key=lambda delta: delta.choice)

    with Served(tmp_path) as served:
        alone = [
            by_choice(served.one(replace(request, cache_salt=str(index))))
            for index, request in enumerate(requests)
        ]
        assert list(map(by_choice, served.all(requests))) == alone
        again = served.all(requests)
        assert list(map(by_choice, again)) == alone
        assert all(reply[-1].cached_tokens == len(reply.prompt) - 1 for reply in again)
        assert served.host.load().preemptions == 0
    with Served(tmp_path, kv_cache_memory_bytes=32_000, max_model_len=128) as served:
        assert list(map(by_choice, served.all(requests))) == alone
        assert served.host.load().preemptions > 0


def test_how_an_answer_ends(tiny_llama):
    with Served(tiny_llama, max_model_len=64) as served:
        letter = served.model.llm.tokenizer.token_id("x")

        def ending(**sampling):
            reply = served.one(chat("Hi", logit_bias={2: 100, letter: 50}, **sampling))
            return reply.text, len(reply.tokens), reply.only(Finished)[0].reason

        assert ending() == ("", 1, "stop")
        assert ending(min_tokens=3) == ("xxx", 4, "stop")
        assert ending(min_tokens=9, stop="xx") == ("x" * 9, 10, "stop")
        assert ending(ignore_eos=True, max_tokens=5) == ("", 5, "length")
        assert ending(ignore_eos=True, stop_token_ids=[2]) == ("", 1, "stop")
        assert ending(ignore_eos=True) == ("", 64 - 21, "length")
        with pytest.raises(LimitExceeded, match="limit of 64 tokens"):
            ending(max_tokens=44)
