"""Real servers as the other one: Antiphon itself, and llama.cpp's with a tiny model of random weights."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx
import numpy as np
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import Finished, TextDelta
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import Grammar, Tools
from tests.generation.test_remote import ALONE, KEY, WEATHER, conversation
from tests.models.served import Served, chat
from tests.server.served import wait_until

CHOICE = Grammar("json", {"enum": ["left", "right"]}, "response_format")
# Like Qwen3.5's in what it refuses, and like SmolLM2's in having no tools
TEMPLATE = """{%- for message in messages -%}
{%- if message.role == "system" and not loop.first %}{{ raise_exception("It must come first.") }}{% endif -%}
{{ message.role + ": " + message.content + "\n" }}{%- endfor -%}
{%- if add_generation_prompt %}{{ "assistant: " }}{% endif -%}"""


def behind(url, **flags):
    return Served(**ALONE, text_model_url=f"{url}/v1", kernels="torch", **flags)


def prompt_tokens(reply):
    return reply.only(Finished)[0].unseen_prompt_tokens


def test_another_antiphon_answers_as_it_does_directly(tiny):
    direct = tiny.chat(temperature=0, max_tokens=12).json()
    with behind(tiny.url, text_model="tiny") as served:
        reply = served.one(chat("Hello", temperature=0, max_tokens=12))
        assert reply.text == direct["choices"][0]["message"]["content"]
        assert prompt_tokens(reply) == direct["usage"]["prompt_tokens"]
        assert (
            served.one(replace(chat("Hello", max_tokens=40), grammar=Grammar("regex", "ab{3}", "regex"))).text
            == "abbb"
        )
        [refused] = served.all([chat("a b " * (served.model.info.max_model_len // 2))])
        assert refused.code == "context_length_exceeded"


def write_gguf(gguf, path):
    tokens, random = [*bytes_to_unicode().values(), "ab", "<|endoftext|>"], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(32_768)
    writer.add_block_count(1)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(len(tokens) - 1)
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_chat_template(TEMPLATE)
    matrices = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    shapes = {f"blk.0.{name}": (64, 64) for name in matrices} | {"token_embd": (len(tokens), 64)}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], 64)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype(np.float32))
    head = random.normal(0, 10, (len(tokens), 64)).astype(np.float32)
    head[ord("~") - ord("!") :] = 0  # It writes ASCII, since llama.cpp fails an answer that is not UTF-8.
    writer.add_tensor("output.weight", head)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(program, model):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --api-key {KEY} -c 16384 -np 1 -t 1 --offline --log-disable"
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False
    )

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return client.get("/health").is_success

    with client, subprocess.Popen([program, "-m", model, *flags.split()]) as process:
        try:
            wait_until(is_ready)
            yield client
        finally:
            process.kill()


@pytest.mark.slow
def test_llama_cpp(tmp_path, monkeypatch):
    gguf = pytest.importorskip("gguf", reason="needs the package gguf, which the extra `bench` has")
    if not (program := shutil.which("llama-server")):
        pytest.skip("needs llama-server on the PATH, such as conda-forge's llama.cpp has")
    write_gguf(gguf, tmp_path / "tiny.gguf")
    with llama_server(program, tmp_path / "tiny.gguf") as llama:
        monkeypatch.setenv("ANTIPHON_TEXT_MODEL_KEY", "wrong")
        with pytest.raises(LoadError, match="refused access"):
            behind(llama.base_url)
        monkeypatch.setenv("ANTIPHON_TEXT_MODEL_KEY", KEY)
        with behind(llama.base_url) as served:
            assert (served.model.info.max_model_len, served.model.info.sight) == (16_384, None)
            letters = {"temperature": 0, "logit_bias": {ord("o") - ord("!"): 100}}
            hello = chat("Hello", max_tokens=3, logprobs=0, **letters)
            reply = served.one(hello)
            assert (reply.text, prompt_tokens(reply)) == ("ooo", len("user: Hello\nassistant: "))
            assert [each.alternatives for delta in reply.only(TextDelta) for each in delta.logprobs] == [
                ()
            ] * 3

            assert served.one(replace(chat("Hi", max_tokens=40), grammar=CHOICE)).text.strip() in (
                '"left"',
                '"right"',
            )
            braces = chat("Hi", max_tokens=9, logit_bias={ord(each) - ord("!"): 100 for each in "{}"})
            any_object = replace(CHOICE, source={"type": "object"})
            assert served.one(replace(braces, grammar=any_object)).text.strip() == "{}"
            assert prompt_tokens(served.one(replace(hello, tools=Tools((WEATHER,))))) > 100
            spoken = conversation(
                ("user", "Hi"), ("system", "Go on."), ("assistant", "A"), ("assistant", "B")
            )
            assert served.one(replace(hello, messages=spoken.messages)).text == "ooo"
            [refused] = served.all([replace(hello, messages=(Message("user", ("o" * 17_000,)),))])
            assert refused.code == "context_length_exceeded"

            served.all([chat("Hello", max_tokens=16_000, **letters)], hang_up_after=TextDelta)
            wait_until(lambda: not llama.get("/slots").json()[0]["is_processing"])
            assert llama.get("/slots").json()[0]["next_token"][0]["n_decoded"] < 16_000
