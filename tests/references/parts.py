"""What the built checkpoints have in common: a tokenizer, seeded weights, and answers that end."""

import json
import math
import re
import string
import zlib

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import Qwen2Tokenizer

ROLES = ["system", "user", "assistant", "\n\n"]
TURN_MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def write_json(path, value):
    path.write_text(json.dumps(value))


def save_tokenizer(folder, specials=(), markup=MARKUP, texts=(), **settings):
    """Qwen's kind: every byte, the words of the roles and the texts, then the added tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    core, kind = Tokenizer(models.BPE()), Qwen2Tokenizer().backend_tokenizer
    core.pre_tokenizer, core.decoder = kind.pre_tokenizer, kind.decoder
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator([*ROLES, *texts], trainer)
    core.add_special_tokens([*TURN_MARKS, *specials])
    core.add_tokens(list(markup))
    core.save(str(folder / "tokenizer.json"))
    added = {index: token.__getstate__() for index, token in core.get_added_tokens_decoder().items()}
    named = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": added}
    write_json(folder / "tokenizer_config.json", named | settings)
    return core


def layers(width, inner, depth, heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_hidden_layers": depth, "num_attention_heads": heads} | others


def random_tensors(shapes):
    """Scaled to keep states near 1. Each is seeded by its name, so a new tensor changes no other."""
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        if len(shape) == 1:  # Plain ones and zeros would hide mistakes.
            values = 0.1 * values + name.endswith(("weight", "alpha"))
        elif not re.search(r"embed_tokens|codec?_embedding|input_embedding|emb_(text|code)", name):
            values /= math.sqrt(math.prod(shape[1:]))
        tensors[name] = torch.from_numpy(values)
    return tensors


def letters(tokenizer, count):
    """So many groups of printable tokens."""
    ids = [tokenizer.token_to_id(letter) for letter in string.ascii_letters]
    return [ids[start::count] for start in range(count)]


def lead_through(groups, tensors, table, head, writers):
    """Has a random decoder write one token from each group in turn, so that its answers end.

    The first few channels of the residual stream say which group is next: the embedding `table` sets them,
    the `head` reads them, and no tensor that matches `writers` touches them. Which token of the group is
    written still depends on the whole network and the whole prompt.
    """
    count, table, head = len(groups), tensors[table], tensors[head]
    for name in tensors:
        if re.match(writers, name):
            tensors[name][:count] = 0
    table[:, :count], head[:, :count] = 0, 0
    table[:, 0] = 4
    for place, group in enumerate(groups):
        head[group, place] = 6
        table[group, 0] = 0
        table[group, (place + 1) % count] = 4


def save_weights(path, tensors):
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path, {"format": "pt"})


def save_shards(folder, tensors):
    homes = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_weights(folder / home, {name: tensors[name] for name in homes if homes[name] == home})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
