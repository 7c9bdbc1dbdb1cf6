"""Two full-width layers of each network in bfloat16, run as a server does, against transformers."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers.models.whisper import modeling_whisper

from antiphon.engine.engine import Engine
from antiphon.engine.kv import Kv
from antiphon.engine.owner import Owner
from antiphon.engine.span import Mask, Span
from antiphon.kernels.ops import Backend
from antiphon.kernels.paged import pages_for
from antiphon.nn import llama, whisper_encoder
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.nn.siglip import Siglip
from antiphon.nn.work import finish
from benchmarks.gpu.errors import check_like_peer, row_errors
from benchmarks.gpu.kernels import random
from benchmarks.gpu.networks import Network, bfloat16_backend, networks
from benchmarks.gpu.trial import Trial

_DEPTH, _POSITIONS, _PATCH, _BANDS = 2, 2048, 14, 80
_TOKENS = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_DECODERS = {
    "llama": "LlamaModel",
    "qwen3": "Qwen3Model",
    "qwen3_moe": "Qwen3MoeModel",
    "talker": "Qwen3OmniMoeTalkerModel",
}


class _Tensors(dict[str, Tensor]):
    read = dict.__getitem__


def random_peer(kind: Any, config: Any, backend: Backend) -> tuple[Module, Checkpoint]:
    """Weights that bfloat16 holds exactly, and so large that each layer matters as much as its input."""
    config._experts_implementation = "eager"
    with backend.device:
        peer = kind(config).eval().requires_grad_(False)
    for name, weight in peer.named_parameters():
        if weight.dim() > 1:
            inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.normal_(std=inputs**-0.5)
        else:
            weight.normal_(float(name.endswith("weight")), 0.2)
        if name.endswith(("q_proj.weight", "q_norm.weight")):  # Or attention would average its values away.
            weight *= 2
        weight.copy_(weight.bfloat16())
    tensors = _Tensors({name.removeprefix("vision_model."): each for name, each in peer.state_dict().items()})
    return peer, Checkpoint(tensors, backend)


def in_both_types(peer: Module, run: Callable[[torch.dtype], Tensor]) -> tuple[Tensor, Tensor]:
    """Its float32 output, and the errors of its bfloat16 one. As in `from_pretrained`, buffers stay wide."""
    expected = run(torch.float32)
    for weight in peer.parameters():
        weight.data = weight.data.bfloat16()
    return expected, row_errors(run(torch.bfloat16), expected)


def _sizes(network: Network) -> dict[str, Any]:
    sizes = {"hidden_size": network.width, "intermediate_size": network.inner}
    return sizes | {"num_hidden_layers": _DEPTH, "num_attention_heads": network.heads.queries}


def _whisper_config(network: Network) -> Any:
    half = {"layers": _DEPTH, "attention_heads": network.heads.queries, "ffn_dim": network.inner}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    sizes |= {"max_source_positions": network.rows, "max_target_positions": _POSITIONS}
    return transformers.WhisperConfig(
        d_model=network.width, num_mel_bins=_BANDS, decoder_start_token_id=1, **sizes, **_TOKENS
    )


def _check_encoder(trial: Trial, network: Network, backend: Backend) -> None:
    if network.kind == "siglip":
        side = _PATCH * math.isqrt(network.rows)
        sizes = _sizes(network) | {"image_size": side, "patch_size": _PATCH, "vision_use_head": False}
        config = transformers.SiglipVisionConfig(**sizes)
        peer, checkpoint = random_peer(transformers.SiglipVisionModel, config, backend)
        x, encoder = random(backend, side, side, 3), Siglip(checkpoint, config)
    else:
        config = _whisper_config(network)
        peer, checkpoint = random_peer(modeling_whisper.WhisperEncoder, config, backend)
        x, encoder = (
            random(backend, 2 * network.rows, _BANDS),
            whisper_encoder.WhisperEncoder(checkpoint, config),
        )
    expected, theirs = in_both_types(peer, lambda dtype: peer(x.movedim(-1, 0)[None].to(dtype))[0][0])
    check_like_peer(trial, str(network), row_errors(finish(encoder(x)), expected), theirs)


def _llama(network: Network, backend: Backend) -> tuple[Module, DecoderWeights]:
    kind, sizes = getattr(transformers, _DECODERS[network.kind]), _sizes(network) | _TOKENS
    sizes |= {"num_key_value_heads": network.heads.keys, "head_dim": network.heads.size}
    sizes |= {
        "attention_bias": network.has_bias,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    if network.experts:
        sizes |= {
            "num_experts": network.experts,
            "num_experts_per_tok": network.top_k,
            "norm_topk_prob": True,
        }
        sizes |= {
            "moe_intermediate_size": network.inner,
            "shared_expert_intermediate_size": 2 * network.inner,
        }
    if network.kind == "talker":  # Shares of a head, for time, height and width
        eighth = network.heads.size // 16
        sizes["rope_parameters"] |= {
            "mrope_section": [4 * eighth, 2 * eighth, 2 * eighth],
            "interleaved": True,
        }
    config = kind.config_class(**sizes)
    peer, checkpoint = random_peer(kind, config, backend)
    return peer, llama.load_headless(checkpoint, random(backend, 1, network.width), config, _POSITIONS)


def _whisper(network: Network, backend: Backend) -> tuple[Module, DecoderWeights]:
    peer, checkpoint = random_peer(modeling_whisper.WhisperDecoder, _whisper_config(network), backend)
    layers = [
        whisper_encoder.load_layer(checkpoint / "layers" / index, network.width, network.heads.queries)
        for index in range(_DEPTH)
    ]
    table, positions = checkpoint.table("embed_tokens"), checkpoint.tensor("embed_positions.weight")
    norm = checkpoint.norm("layer_norm", whisper_encoder.NORM_EPS)
    return peer, DecoderWeights(table, positions, layers, norm, None)


async def _feed(decoder: Decoder, inputs: Sequence[Tensor], steps: Sequence[int], memory: Tensor) -> Tensor:
    """Each sequence's last `steps` rows go one at a time, and so through graphs of several heights."""
    engine = Engine(len(inputs), _POSITIONS // 2)
    scheduler = engine.add_decoder(decoder)
    engine.allocate()

    async def feed(x: Tensor, steps: int) -> Tensor:
        prompt, *rows = x.split([len(x) - steps, *[1] * steps])
        with Kv(scheduler, Owner()) as kv:
            heard = [Span.of(memory, mask=Mask.MEMORY)] if len(memory) else []
            outputs = [await kv.feed(*heard, Span.of(prompt), outputs=len(prompt))]
            outputs += [await kv.feed(Span.of(row)) for row in rows]
        return torch.cat([output.hidden for output in outputs])

    async with asyncio.TaskGroup() as tasks:
        computing = tasks.create_task(engine.run())
        outputs = await asyncio.gather(*map(feed, inputs, steps))
        computing.cancel()
    return torch.cat(outputs)


def _check_decoder(trial: Trial, network: Network, backend: Backend) -> None:
    recalls = network.kind == "whisper decoder"
    peer, weights = (_whisper if recalls else _llama)(network, backend)
    lengths, steps = trial.sized(([1500, 300, 37], [20, 12, 4]), ([7, 4], [2, 1]))
    inputs = [random(backend, length, network.width) for length in lengths]
    memory = random(backend, lengths[0] * recalls, network.width)

    def run(dtype: torch.dtype) -> Tensor:
        heard = {"encoder_hidden_states": memory[None].to(dtype)} if recalls else {}
        return torch.cat(
            [peer(inputs_embeds=x[None].to(dtype), use_cache=False, **heard)[0][0] for x in inputs]
        )

    expected, theirs = in_both_types(peer, run)
    decoder = Decoder(weights, backend, 2 * len(lengths) * pages_for(2 * lengths[0]))
    ours = row_errors(asyncio.run(_feed(decoder, inputs, steps, memory)), expected)
    is_decode = torch.cat(
        [torch.arange(rows) >= rows - count for rows, count in zip(lengths, steps, strict=True)]
    )
    check_like_peer(trial, f"{network}, prompts", ours[~is_decode], theirs)
    check_like_peer(trial, f"{network}, decodes", ours[is_decode], theirs)


def check(trial: Trial) -> None:
    for network in networks(trial):
        if not network.window:  # transformers' Llama has none.
            with trial.step(str(network)):
                (_check_encoder if network.is_encoder else _check_decoder)(
                    trial, network, bfloat16_backend(trial)
                )
