"""These families differ only in which tensors a layer has, so the shared loader covers them all."""

from antiphon.generation.language_model import LanguageModel, decoder_footprint
from antiphon.loader.materials import Materials
from antiphon.nn.llama import load_decoder

footprint = decoder_footprint


def load(materials: Materials) -> LanguageModel:
    return LanguageModel(
        materials, load_decoder(materials.checkpoint, "model", materials.config, materials.context)
    )
