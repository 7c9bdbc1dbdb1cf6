"""Slices a picture, and turns each piece into a fixed count of rows."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention
from transformers import SiglipVisionConfig

from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.settings import require
from antiphon.nn.siglip import Siglip
from antiphon.nn.work import Work, by_rows, mapped, products, singly
from antiphon.plugin import Embeds, Encodings, Materials, Pixels, Scope, Span, content_hash, read_json

_WIDTH_A_HEAD = 128  # Heads are wider where this does not divide the width.
Size = tuple[int, int]  # Width and height, or columns and rows


@dataclass(frozen=True)
class Slicing:
    side: int
    patch: int

    def fit(self, width: int, height: int) -> Size:
        """About the area of a square of `side`, in whole patches."""
        ratio = width / height
        tall = int(self.side / math.sqrt(ratio))
        wide, tall = (max(round(each / self.patch), 1) * self.patch for each in (int(tall * ratio), tall))
        return wide, tall

    def grid(self, width: int, height: int, most: int) -> Size:
        wanted = min(math.ceil(width * height / self.side**2), most)
        counts = range(max(wanted - 1, 2), min(wanted + 1, most) + 1) if wanted > 1 else ()
        grids = [
            (across, count // across)
            for count in counts
            for across in range(1, count + 1)
            if count % across == 0
        ]
        shape = math.log(width / height)
        return min(grids, key=lambda grid: abs(shape - math.log(grid[0] / grid[1])), default=(0, 0))

    def cut(self, pixels: Pixels, columns: int, rows: int) -> list[Pixels]:
        """The overview, then the cells row by row."""
        image = Image.fromarray(pixels)
        pieces = [np.array(image.resize(self.fit(*image.size), Image.Resampling.BICUBIC))]
        if columns:
            wide, tall = self.fit(round(image.width / columns), round(image.height / rows))
            whole = np.array(image.resize((wide * columns, tall * rows), Image.Resampling.BICUBIC))
            pieces += [
                cell.copy() for band in np.split(whole, rows) for cell in np.split(band, columns, axis=1)
            ]
        return pieces


class _Resampler:
    def __init__(self, weights: Checkpoint) -> None:
        self._backend = backend = weights.backend
        matrices, biases = (weights.read(f"attn.in_proj_{kind}").chunk(3) for kind in ("weight", "bias"))
        query, key, value = map(backend.linear, matrices, biases)
        widen, out, last = weights.linear("kv_proj"), weights.linear("attn.out_proj"), weights.read("proj")
        project = backend.linear(last.T.contiguous())
        first_norm, norm, last_norm = (weights.norm(name, 1e-6) for name in ("ln_q", "ln_kv", "ln_post"))
        queries = weights.tensor("query")
        queries = layer_norm(queries, queries.shape[1:], first_norm.weight, first_norm.bias, first_norm.eps)
        self.queries = backend.compile(lambda ops, x: ops.linear(x, query))(queries)
        self._widen = backend.compile(lambda ops, x: ops.norm(ops.linear(x, widen), norm))
        self._key = backend.compile(lambda ops, x: ops.linear(x, key))
        self._value = backend.compile(lambda ops, x: ops.linear(x, value))
        self._finish = backend.compile(
            lambda ops, x: ops.linear(ops.norm(ops.linear(x, out), last_norm), project)
        )
        self._costs = products(widen, key, value), products(out, project)
        quarter = queries.shape[1] // 4
        self._frequencies = 10_000 ** -(torch.arange(quarter, device=backend.device) / quarter)

    def __call__(self, patches: Tensor, columns: int) -> Work[Tensor]:
        def keys_and_values(rows: slice) -> Tensor:
            index = torch.arange(rows.start, rows.stop, device=patches.device)[:, None]
            across, down = index % columns * self._frequencies, index // columns * self._frequencies
            places = torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], dim=1)
            wide = self._widen(patches[rows])
            return torch.cat([self._key(wide + places), self._value(wide)], dim=1)

        def heads(x: Tensor) -> Tensor:
            return x.unflatten(1, (x.shape[1] // _WIDTH_A_HEAD, -1)).transpose(0, 1)[None]

        def gather(queries: Tensor) -> Tensor:
            keys, values = map(heads, both.chunk(2, dim=1))
            attended = scaled_dot_product_attention(heads(queries), keys, values)
            return self._finish(attended[0].transpose(0, 1).flatten(1))

        both = yield from by_rows(self._backend, keys_and_values, len(patches), self._costs[0])
        return (yield from mapped(self._backend, gather, self.queries, self._costs[1] + both.numel()))


class VisionEncoder:
    def __init__(self, materials: Materials) -> None:
        config, settings = materials.config, read_json(materials.folder / "preprocessor_config.json")
        require(settings, {"norm_mean": (0.5,), "norm_std": (0.5,)})
        vision = SiglipVisionConfig(**config.vision_config)
        vision.num_hidden_layers -= getattr(config, "drop_vision_last_layer", False)
        self.most_slices: int = settings.get("max_slice_nums", 9) if settings.get("slice_mode", True) else 1
        self.numbers_pictures: bool = settings.get("use_image_id", True)
        self._slicing = Slicing(settings.get("scale_resolution", 448), vision.patch_size)
        self._buckets = vision.image_size // vision.patch_size
        self._tower = Siglip(materials.checkpoint / "vpm", vision)
        self._resample = _Resampler(materials.checkpoint / "resampler")
        self._encode = Encodings(materials.engine, "vision encoder", singly(self._rows), self._tower.count)
        self._spell = materials.tokenizer.encode
        self._placeholders = self._spell("<unk>") * len(self._resample.queries)

    def spans(self, scope: Scope, pixels: Pixels, most_slices: int, between_rows: str = "") -> list[Span]:
        columns, rows = self._slicing.grid(pixels.shape[1], pixels.shape[0], most_slices)
        digest = content_hash(np.ascontiguousarray(pixels), repr((columns, rows)).encode())
        pieces: list[Pixels] = []
        uncut, cutting = [pixels], asyncio.Lock()

        async def embed(index: int) -> Tensor:
            async with cutting:
                if uncut:
                    pieces.extend(await asyncio.to_thread(self._slicing.cut, uncut[0], columns, rows))
                    uncut.clear()  # This function lives as long as its rows, through a whole conversation.
            return await self._encode(scope, pieces[index])

        spans: list[Span] = []
        for index in range(1 + columns * rows):
            tag, begins_row = "slice" if index else "image", index > 1 and (index - 1) % columns == 0
            embeds = Embeds(compute=partial(embed, index), digest=digest + bytes([index]))
            opener, closer = self._spell(f"{between_rows * begins_row}<{tag}>"), self._spell(f"</{tag}>")
            spans += Span(opener), Span(self._placeholders, embeds), Span(closer)
        return spans

    def _bucketed(self, count: int) -> Tensor:
        """In float32 as in training, which settles some ties otherwise than exact sums would."""
        bounds = torch.arange(1 / self._buckets, 1.0, 1 / self._buckets)
        return torch.bucketize(torch.arange(0, 1 - 1e-6, 1 / count), bounds, right=True)

    def _rows(self, piece: Pixels) -> Work[Tensor]:
        device = self._resample.queries.device
        rows, columns = (side // self._slicing.patch for side in piece.shape[:2])
        places = (self._bucketed(rows)[:, None] * self._buckets + self._bucketed(columns)).flatten()
        patches = yield from self._tower(upload(piece, device) / 127.5 - 1, upload(places, device))
        return (yield from self._resample(patches, columns))
