"""The SigLIP vision encoder."""

from typing import Any

from torch import Tensor

from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.encoder import Encoder
from antiphon.nn.layer import Attention, GeluMlp, Heads, Layer
from antiphon.nn.settings import EXACT_GELU, TANH_GELU, require
from antiphon.nn.work import Work, mapped
from antiphon.protocol.parts import Pixels


def _load_layer(layer: Checkpoint, config: Any) -> Layer:
    count, eps, attention = config.num_attention_heads, config.layer_norm_eps, layer / "self_attn"
    return Layer(
        Heads(count, count, config.hidden_size // count),
        Attention(
            layer.norm("layer_norm1", eps),
            attention.linear("q_proj", "k_proj", "v_proj"),
            attention.linear("out_proj"),
        ),
        layer.norm("layer_norm2", eps),
        GeluMlp(layer.linear("mlp.fc1"), layer.linear("mlp.fc2"), tanh=config.hidden_act in TANH_GELU),
    )


class Siglip:
    def __init__(self, checkpoint: Checkpoint, config: Any, channels_last: bool = False) -> None:
        """`channels_last` is the order of a patch's values in the weights. A convolution has them first."""
        require(config, {"hidden_act": EXACT_GELU + TANH_GELU, "num_channels": (3,)})
        self._backend, self._channel_axis = checkpoint.backend, -1 if channels_last else 2
        self._patch = config.patch_size
        self._embed = checkpoint.projection("embeddings.patch_embedding")
        self._positions = checkpoint.tensor("embeddings.position_embedding.weight")
        layers = [
            _load_layer(checkpoint / "encoder.layers" / i, config) for i in range(config.num_hidden_layers)
        ]
        norm = checkpoint.norm("post_layernorm", config.layer_norm_eps)
        self._encoder = Encoder(layers, norm, self._backend, len(self._positions))

    def count(self, pixels: Pixels) -> int:
        return (pixels.shape[0] // self._patch) * (pixels.shape[1] // self._patch)

    def __call__(self, pixels: Tensor, places: Tensor | slice = slice(None)) -> Work[Tensor]:
        """Normalised (height, width, 3) pixels to one row a patch.

        A picture that is not of the native size needs its patches' `places` in the table of positions.
        """
        patches = pixels.unfold(0, self._patch, self._patch).unfold(1, self._patch, self._patch)
        rows = patches.movedim(2, self._channel_axis).flatten(2).flatten(0, 1)
        x = yield from mapped(self._backend, self._embed, rows, rows.shape[1] * self._positions.shape[1])
        return (yield from self._encoder(x + self._positions[places]))[-1]
