"""Models that run on transformers, against their own plain forward passes."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import AudioDelta, Echo, Finished, TextDelta
from antiphon.protocol.requests import CompletionRequest, Grammar
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import FLOAT32, Served, chat
from tests.tiny import SIZES, byte_tokenizer

SMALL = SIZES | {"hidden_size": 48, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1}
RECURRENT = {"ssm_state_size": 8, "mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 2, "chunk_size": 32}
KINDS = {
    "gemma4_text": {
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 16,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "hidden_size_per_layer_input": 4,
    },
    "nemotron_h": RECURRENT | {"layers_block_type": ["mamba", "attention"], "use_mamba_kernels": False},
    "mimo_v2_flash": {
        "head_dim": 24,
        "v_head_dim": 8,
        "num_key_value_heads": 1,
        "sliding_window": 20,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "mamba": {},
    "phi3": {  # One prompt starts past 24 positions, and the other's answer crosses them.
        "original_max_position_embeddings": 24,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
        },
    },
    "openai-gpt": {},  # It has no cache.
    "llama": {"hidden_act": "relu"},
}


def save(folder, kind):
    torch.manual_seed(0)
    sizes = {name: value for name, value in SMALL.items() if kind != "mamba" or "head" not in name}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | KINDS[kind])).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):  # With no cache, so that it shares none of our handling of one.
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_prompt_scores_equal_those_of_transformers(tmp_path, kind, caplog):
    oracle, long = save(tmp_path, kind), "A prompt of more than one chunk. " * 9
    caplog.set_level(logging.INFO, "antiphon")
    scored = CompletionRequest(prompt=long[:70], echo=True, sampling=SamplingParams(logprobs=0, max_tokens=1))
    with Served(tmp_path, **FLOAT32, max_num_seqs=1) as served:
        fed = []
        served.model.llm._network.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
        requests = [chat(text, max_tokens=5, ignore_eos=True, n=n) for text, n in [(long, 1), ("Hi", 2)]]
        served.all([requests[1]] * 3, hang_up_after=TextDelta)  # Each gives its placement back.
        first, twice, echoed = served.all([*requests, scored])
    assert max(fed) == 256 or kind in ("nemotron_h", "mamba", "openai-gpt")
    assert (1 in fed) == (kind != "openai-gpt")
    assert "runs on transformers" in caplog.text
    assert first.tokens == greedy(oracle, first.prompt, 5)
    for choice in (0, 1):
        tokens = [delta.token_id for delta in twice.only(TextDelta) if delta.choice == choice]
        assert tokens == greedy(oracle, twice.prompt, 5)
    ids = torch.tensor(echoed.prompt)
    expected = oracle(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten().tolist()
    assert [each.logprob for each in echoed.only(Echo)[0].logprobs[1:]] == pytest.approx(expected, abs=1e-3)


def test_choices_keep_within_the_cache_by_taking_turns(tmp_path):
    oracle, held = save(tmp_path, "llama"), []
    token_bytes = 2 * 2 * 2 * 8 * 4
    with Served(tmp_path, **FLOAT32, max_model_len=60, kv_cache_memory_bytes=90 * token_bytes) as served:
        model = served.model.llm
        model._network.register_forward_hook(
            lambda *_: held.append(sum(each.computed for each in model.sequences))
        )
        reply = served.one(chat("Hi", max_tokens=20, ignore_eos=True, n=6))
    assert 60 < max(held) <= 90 and not model.sequences
    expected = greedy(oracle, reply.prompt, 20)
    for choice in range(6):
        assert [delta.token_id for delta in reply.only(TextDelta) if delta.choice == choice] == expected


def test_a_missing_tensor_is_not_made_up(tmp_path):
    save(tmp_path, "llama")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(LoadError, match=r"no tensor named model\.norm\.weight"):
        Served(tmp_path)


def test_reasoning_and_calls_come_apart_as_on_our_decoder(golden_or_built):
    request = chat("What is two plus three?", max_tokens=200)
    replies = []
    for impl in ("antiphon", "transformers"):
        with Served(golden_or_built("qwen3-think"), model_impl=impl, **FLOAT32) as served:
            replies.append(served.one(request).only(TextDelta | Finished))
    assert replies[0] == replies[1] and any(delta.reasoning for delta in replies[1][:-1])


@pytest.mark.slow
def test_distilgpt2_completes_follows_a_schema_and_speaks(published):
    folder = published("distilbert/distilgpt2")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    schema = {
        "type": "object",
        "properties": {"yes": {"type": "boolean"}},
        "required": ["yes"],
        "additionalProperties": False,
    }
    prompt = CompletionRequest(
        prompt="The café's owner said", sampling=SamplingParams(temperature=0, max_tokens=12)
    )
    shaped = replace(
        chat("Is it?", temperature=1, seed=0, max_tokens=60), grammar=Grammar("json", schema, "schema")
    )
    with Served(folder, chat_template=template, tts_voice="en_US-ljspeech-medium") as served:
        completed, answer, spoken = served.all(
            [prompt, shaped, replace(prompt, voice="en_US-ljspeech-medium")]
        )
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder), completed.prompt, 12)
    assert completed.text == spoken.text == AutoTokenizer.from_pretrained(folder).decode(expected)
    assert json.loads(answer.text)["yes"] in (True, False)
    assert len(spoken.samples) > spoken.only(AudioDelta)[0].rate
