"""A random BAGEL, which draws pictures of up to 256 pixels a side."""

from transformers import Qwen2Config

from antiphon.models.bagel.weights import shapes
from tests.references import parts

MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
NARROWER = {128: 32, 256: 32, 512: 64}  # The VAE's widths, which no configuration states


def build(folder):
    tokenizer = parts.save_tokenizer(folder, MARKS, markup=["<|fim_middle|>"], texts=[" a"])
    end = tokenizer.token_to_id("<|im_end|>")
    vision = parts.layers(32, 48, 3, 2, image_size=238, patch_size=14)
    decoder = parts.layers(128, 96, 3, 4, num_key_value_heads=2, vocab_size=320, eos_token_id=end)
    decoder |= {"model_type": "qwen2", "max_position_embeddings": 32_768, "rope_theta": 1e6}
    parts.write_json(folder / "config.json", {"model_type": "bagel"})
    parts.write_json(folder / "llm_config.json", decoder)
    parts.write_json(folder / "vit_config.json", vision)

    listed, vae = dict(shapes(Qwen2Config(**decoder, vit_config=vision))), {}
    for name in [name for name in listed if name.startswith(("encoder.", "decoder."))]:
        vae[name] = tuple(NARROWER.get(size, size) for size in listed.pop(name))
    for name in [name for name in vae if name.endswith("nin_shortcut.weight")]:
        if vae[name][0] == vae[name][1]:  # Only a block that changes the width has one.
            del vae[name], vae[name.replace("weight", "bias")]
    tensors = parts.random_tensors(listed | {"latent_pos_embed.pos_embed": (16 * 16, 128)})
    parts.lead_through(
        [*parts.letters(tokenizer, 12), [end]],
        tensors,
        "language_model.model.embed_tokens.weight",
        "language_model.lm_head.weight",
        r"language_model.*\.(o_proj|mlp\.down_proj)\.",
    )
    parts.save_weights(folder / "ema.safetensors", tensors)
    parts.save_weights(folder / "ae.safetensors", parts.random_tensors(vae))
