"""llama.cpp through its low-level API, with nothing in the loop that a greedy answer does not need."""

import ctypes
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as llama
import numpy as np

from benchmarks.harness.report import cores

SEQUENCE_TOKENS = 512

Prompts = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Settings:
    flash_attention: bool = False
    micro_batch: int = 512
    unified_cache: bool = False

    def __str__(self) -> str:
        flash = "on" if self.flash_attention else "off"
        unified = ", unified cache" if self.unified_cache else ""
        return f"flash attention {flash}, micro-batch {self.micro_batch}{unified}"


class Model:
    def __init__(self, path: Path) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama.llama_backend_init()
        params = llama.llama_model_default_params()
        params.n_gpu_layers = 0
        self.handle = llama.llama_model_load_from_file(bytes(path), params)
        if not self.handle:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self._vocab = llama.llama_model_get_vocab(self.handle)
        self.vocab_size = llama.llama_vocab_n_tokens(self._vocab)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * len(data))()
        return tokens[: llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), False, True)]

    def piece(self, token: int) -> bytes:
        buffer = ctypes.create_string_buffer(256)
        size = llama.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, False)
        return buffer.raw[:size]

    def ends_answer(self, token: int) -> bool:
        return llama.llama_vocab_is_eog(self._vocab, token)

    def close(self) -> None:
        llama.llama_model_free(self.handle)


class Context:
    def __init__(
        self, model: Model, settings: Settings, sequences: int = 1, tokens: int = SEQUENCE_TOKENS
    ) -> None:
        self.model = model
        self.settings = settings
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = tokens * sequences
        params.n_ubatch = settings.micro_batch
        params.n_seq_max = sequences
        params.n_threads = params.n_threads_batch = cores()
        params.kv_unified = settings.unified_cache
        params.no_perf = True
        params.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if settings.flash_attention
            else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._handle = llama.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise RuntimeError(f"llama.cpp refused a context with {settings}.")
        self._batch = llama.llama_batch_init(params.n_batch, 0, 1)
        self._held: Sequence[int] = ()

    def generate(self, prompts: Prompts) -> Iterator[list[int]]:
        """The next greedy token of every sequence, without end. A step is one `llama_decode`."""
        llama.llama_memory_clear(llama.llama_get_memory(self._handle), False)
        tokens = self._step(prompts, [0] * len(prompts))
        for step in itertools.count():
            yield tokens
            tokens = self._step([[token] for token in tokens], [len(prompt) + step for prompt in prompts])

    def seconds(self, prompts: Prompts, new_tokens: int) -> float:
        start = time.perf_counter()
        list(itertools.islice(self.generate(prompts), new_tokens))
        return time.perf_counter() - start

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """After each of the tokens, from an empty cache."""
        llama.llama_memory_clear(llama.llama_get_memory(self._handle), False)
        self._step([tokens], [0], scores_all=True)
        shape = (len(tokens), self.model.vocab_size)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._handle), shape).copy()

    def seconds_after(self, prompt: Sequence[int], new_tokens: int) -> float:
        """To decode after a long prompt. All but its last token stay cached from the call before."""
        memory, held = llama.llama_get_memory(self._handle), len(prompt) - 1
        if self._held != prompt[:held]:
            llama.llama_memory_clear(memory, False)
            self._step([prompt[:held]], [0])
            self._held = prompt[:held]
        llama.llama_memory_seq_rm(memory, 0, held, -1)
        tokens, start = [prompt[-1]], time.perf_counter()
        for step in range(new_tokens):
            tokens = self._step([tokens], [held + step])
        return time.perf_counter() - start

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._handle)

    def _step(self, feeds: Prompts, starts: Sequence[int], scores_all: bool = False) -> list[int]:
        batch, row, last_rows = self._batch, 0, []
        for sequence, (tokens, start) in enumerate(zip(feeds, starts, strict=True)):
            for offset, token in enumerate(tokens):
                batch.token[row] = token
                batch.pos[row] = start + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                batch.logits[row] = scores_all or offset == len(tokens) - 1
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = (llama.llama_get_logits_ith(self._handle, row) for row in last_rows)
        return [int(np.ctypeslib.as_array(one, (self.model.vocab_size,)).argmax()) for one in logits]


def fastest_context(model: Model, prompts: Prompts, new_tokens: int) -> Context:
    """Try each setting that can matter on this work, and keep the fastest."""
    micro_batches = (512, 128) if sum(map(len, prompts)) > 128 else (512,)
    unified = (False, True) if len(prompts) > 1 else (False,)
    seconds = {}
    for options in itertools.product((False, True), micro_batches, unified):
        context = Context(model, Settings(*options), len(prompts))
        context.seconds([prompt[:2] for prompt in prompts], 2)  # Pages the weights in.
        seconds[context.settings] = context.seconds(prompts, new_tokens)
        context.close()
    return Context(model, min(seconds, key=seconds.__getitem__), len(prompts))


def build_features() -> str:
    return llama.llama_print_system_info().decode().replace(" = 1 |", ",").strip(", ")
