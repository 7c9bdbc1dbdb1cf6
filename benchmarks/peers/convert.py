"""The peers' copies of the models, converted from the same checkpoints that the server loads."""

import contextlib
import itertools
import json
from pathlib import Path

import gguf
import numpy as np
import torch
from ctranslate2.converters import TransformersConverter
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.harness.cache import cached
from benchmarks.harness.report import progress
from benchmarks.peers import llama

Q8_0, Q4_0 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0
_AGREEMENT = {Q8_0: 0.85, Q4_0: 0.6}  # Q8_0 changes about one top token in twenty, and Q4_0 one in five.


def whisper_int8(name: str) -> Path:
    def write(path: Path) -> None:
        progress(f"Converting {name} for CTranslate2")
        converter = TransformersConverter(name, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(str(path), quantization="int8")

    return cached(f"{name.replace('/', '--')}-ct2-int8", write)


def smollm_q8(name: str) -> Path:
    return _smollm(name, Q8_0)


def smollm_q4(name: str) -> Path:
    """As llama-quantize makes it: the embeddings, which are also the head, stay at eight bits."""
    return _smollm(name, Q4_0)


def _smollm(name: str, kind: gguf.GGMLQuantizationType) -> Path:
    def write(path: Path) -> None:
        progress(f"Converting {name} to GGUF")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
        _add_shape(writer, model)
        _add_tokenizer(writer, tokenizer)
        _add_weights(writer, model, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        _verify(path, model, tokenizer, _AGREEMENT[kind])

    return cached(f"{name.replace('/', '--')}-{kind.name.lower()}.gguf", write)


def _add_shape(writer: gguf.GGUFWriter, model: PreTrainedModel) -> None:
    config = model.config
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase) -> None:
    ids = range(len(tokenizer))
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _add_weights(writer: gguf.GGUFWriter, model: PreTrainedModel, kind: gguf.GGMLQuantizationType) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    # A tied output matrix is not listed again, and llama.cpp ties it likewise.
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pair_rotary_rows(weight, model.config.head_dim)
        target = names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 1:
            writer.add_tensor(target, weight)
        else:
            stored = Q8_0 if target == "token_embd.weight" else kind
            writer.add_tensor(target, gguf.quantize(weight, stored), raw_dtype=stored)


def _pair_rotary_rows(weight: np.ndarray, head_size: int) -> np.ndarray:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    order = np.arange(head_size).reshape(2, -1).T.ravel()
    return weight.reshape(-1, head_size, weight.shape[1])[:, order].reshape(weight.shape)


def _verify(path: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, least: float) -> None:
    """A peer that answers nonsense would speak a different first clause."""
    question = [{"role": "user", "content": "Why is the sky blue? Explain it to a 10-year-old."}]
    text = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    with (
        contextlib.closing(llama.Model(path)) as peer,
        contextlib.closing(llama.Context(peer, llama.Settings())) as context,
    ):
        if peer.tokenize(text) != prompt:
            raise RuntimeError("The GGUF tokenizer differs from the checkpoint's.")
        answer = [token for (token,) in itertools.islice(context.generate([prompt]), 48)]
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    same = int((logits.argmax(-1) == torch.tensor(answer)).sum())
    progress(f"{same} of {len(answer)} tokens are transformers' choice too: {tokenizer.decode(answer)!r}")
    if same < least * len(answer):
        raise RuntimeError("The GGUF model does not answer like the checkpoint.")
