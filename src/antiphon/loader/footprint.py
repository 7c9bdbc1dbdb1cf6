"""What a checkpoint needs of a device's memory."""

from dataclasses import dataclass, fields, replace
from typing import Any

from antiphon.nn import llama
from antiphon.protocol.errors import Unsupported


@dataclass(frozen=True)
class Footprint:
    """A checkpoint's needs, from its configuration alone."""

    multiplied_parameters: int = 0
    embedding_parameters: int = 0
    cache_values_per_token: int = 0
    positions: int = 0
    fixed_cache_tokens: int = 0  # If 0, the cache is sized to the context length and the free memory.
    unquantised_parameters: int = 0
    media_values: int = 0  # Activations for its largest input, which the cache should leave room for
    decoders: tuple[Any, ...] = ()  # Their configurations. Ranks can split the first.
    int4_parameters: int = 0  # Those of the multiplied ones that int4 applies to
    expert_parameters: int = 0  # Those of these that are in experts, whose groups are longer
    media_tokens: int = 0  # Of that largest input, if a shorter context means a smaller one
    working_bytes: int = 0  # What else it holds on a GPU at its peak, such as a vocoder's graphs
    speaker_bytes: int = 0  # For each request that is speaking, outside the cache

    def __add__(self, other: "Footprint") -> "Footprint":
        """Of two stages on one device. Their caches grow together, up to the first's positions."""
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        return replace(Footprint(**sums), positions=self.positions)


def decoder_footprint(config: Any, other_parameters: int = 0) -> Footprint:
    if feature := llama.unsupported_feature(config):
        raise Unsupported(f"This checkpoint uses {feature}, which is not supported.", feature)
    heads, rope, positions = llama.heads_of(config), config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "yarn":  # Qwen's instructions for it leave the stated length as it was.
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return Footprint(
        llama.multiplied_parameters(config) + other_parameters,
        config.vocab_size * config.hidden_size,
        2 * config.num_hidden_layers * heads.keys * heads.size,
        positions,
        int4_parameters=llama.layer_parameters(config),
        expert_parameters=llama.expert_parameters(config),
        decoders=(config,),
    )
