"""These families differ only in which tensors a layer has, so the shared loader covers them all."""

from antiphon.nn.llama import load_decoder
from antiphon.plugin import LanguageModel, Materials, decoder_footprint

footprint = decoder_footprint


def load(materials: Materials) -> LanguageModel:
    return LanguageModel(
        materials, load_decoder(materials.checkpoint, "model", materials.config, materials.context)
    )
