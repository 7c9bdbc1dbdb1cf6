"""The authors' rule for resizing a picture."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from antiphon.plugin import Pixels

Size = tuple[int, int]  # Height, width
_MAX_AREA = 14 * 14 * 9 * 1024


@dataclass(frozen=True)
class Resize:
    longest: int
    shortest: int
    stride: int

    def size(self, size: Size) -> Size:
        size = self._scaled(size, max(min(self.longest / max(size), 1), self.shortest / min(size)))
        if (area := size[0] * size[1]) > _MAX_AREA:
            size = self._scaled(size, _MAX_AREA / area)  # With no square root, as the authors have it
        return self._scaled(size, self.longest / max(size)) if max(size) > self.longest else size

    def _scaled(self, size: Size, scale: float) -> Size:
        height, width = (max(1, round(round(side * scale) / self.stride)) * self.stride for side in size)
        return height, width

    def __call__(self, pixels: Pixels) -> Pixels:
        height, width = self.size(pixels.shape[:2])
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
