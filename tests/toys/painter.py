"""A family that only draws. A picture is one colour, which tells what it was asked."""

import numpy as np

from antiphon.plugin import Draw, Drawn, Finished, Footprint, ModelInfo, Option, Sight, Started

WEIGHTS = None


def footprint(config):
    return Footprint()


class Painter(Draw):
    def __init__(self, materials):
        options, sight = (Option("shade", int, 0, 255),), Sight(64, 64, 1, 1)
        self.info = ModelInfo(materials.name, 0, False, sight, (), drawing_side=64, options=options)

    async def warm_up(self, scope):
        pass

    async def draw(self, scope, request, out):
        await out.send(Started())
        colour = len(request.prompt), len(request.pictures), request.options.get("shade", 0)
        for choice in range(request.sampling.n):
            size = request.drawing.height or 8, request.drawing.width or 8, 3
            await out.send(Drawn(choice, np.full(size, colour, np.uint8)))
            await out.send(Finished(choice, "stop"))


load = Painter
