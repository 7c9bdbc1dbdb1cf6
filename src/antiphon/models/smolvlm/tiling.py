"""Cuts a picture into the square tiles that the encoder takes, as the model's processor does."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from antiphon.plugin import Pixels


@dataclass(frozen=True)
class Tiling:
    tile_side: int
    longest_side: int
    resample: Image.Resampling

    def _scaled_size(self, pixels: Pixels) -> tuple[int, int]:
        height, width = pixels.shape[:2]
        aspect = width / height
        short = int(self.longest_side / aspect if width >= height else self.longest_side * aspect)
        short = max(short + short % 2, 1)
        return (self.longest_side, short) if width >= height else (short, self.longest_side)

    def grid(self, pixels: Pixels) -> tuple[int, int]:
        """Columns and rows of tiles at high detail; (0, 0) if the overview shows as much."""
        width, height = self._scaled_size(pixels)
        along = -(-self.longest_side // self.tile_side)
        aspect, long = width / height, along * self.tile_side
        across = max(1, -(-int(long / aspect if width >= height else long * aspect) // self.tile_side))
        if along == 1:
            return 0, 0
        return (along, across) if width >= height else (across, along)

    def cut(self, pixels: Pixels, high_detail: bool) -> list[Pixels]:
        """At high detail the tiles, row by row; then an overview of the whole."""
        side = self.tile_side
        image = Image.fromarray(pixels).resize(self._scaled_size(pixels), self.resample)
        columns, rows = self.grid(pixels) if high_detail else (0, 0)
        if rows:
            image = image.resize((columns * side, rows * side), self.resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [np.array(tile) for tile in [*tiles, image.resize((side, side), self.resample)]]
