"""BAGEL's config.json is misleading, and in early copies not even JSON. Its settings are in two others."""

from typing import Any

from antiphon.loader.hub import Source


class SplitSource(Source):
    def _describe(self) -> tuple[str, dict[str, Any]]:
        return "bagel", self.read("llm_config.json") | {"vit_config": self.read("vit_config.json")}
