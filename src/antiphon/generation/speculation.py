"""Prompt-lookup speculation: guesses that text goes on as it did before, and checks that in the same step."""

from collections import deque
from collections.abc import Callable, Sequence

from antiphon.engine.kv import Kv
from antiphon.engine.sampler import Logits
from antiphon.engine.span import Span
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.nn.decoder import DecoderWeights
from antiphon.nn.layer import GatedMlp

_MOST_GUESSES = 5  # A second row adds a twentieth to a step, and each after the third about a sixth.
_NARROWEST = 512  # Below this, a step is not spent on reading weights.


def is_worth_guessing(weights: DecoderWeights, backend: Backend) -> bool:
    """Only these kernels give a row the same bits in any batch. With experts, each row reads more weights."""
    is_dense = all(isinstance(layer.mlp, GatedMlp) for layer in weights.layers)
    return isinstance(backend, CpuBackend) and is_dense and weights.embeddings.shape[1] >= _NARROWEST


class Lookup:
    """Gives the very logits that feeding one token at a time would, so sampling is unchanged."""

    def __init__(self, kv: Kv, prompt: Sequence[int], may_guess: Callable[[], bool]) -> None:
        self._kv = kv
        self._may_guess = may_guess
        self._tokens = list(prompt)
        self._sequels: dict[tuple[int, int], int] = {}  # Where the text last went on after each pair
        self._indexed = 2
        self._fed: deque[tuple[int, Logits]] = deque()  # Guesses in the cache, and what follows each
        self._length = 1

    def _guess(self, most: int) -> list[int]:
        tokens = self._tokens
        for index in range(self._indexed, len(tokens)):
            self._sequels[tokens[index - 2], tokens[index - 1]] = index
        self._indexed = len(tokens)
        start = self._sequels.get((tokens[-2], tokens[-1]), len(tokens))
        return tokens[start : start + min(most, self._length)]

    async def logits_after(self, token: int, most_guesses: int) -> Logits:
        self._tokens.append(token)
        if self._fed and self._fed[0][0] == token:
            if len(self._fed) == 1:
                self._length = min(2 * self._length + 1, _MOST_GUESSES)
            return self._fed.popleft()[1]
        if self._fed:
            await self._kv.cut(len(self._kv) - len(self._fed))
            self._length = 1
        guesses = self._guess(most_guesses) if self._may_guess() else []
        rows = (await self._kv.feed(Span([token, *guesses]), outputs=1 + len(guesses))).logits.numpy()
        self._fed = deque(zip(guesses, rows[1:], strict=True))
        return rows[0]
