"""Quantised weights on disk, so that a later start only reads them. A file holds one layer."""

import hashlib
import json
import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from antiphon.cache import cache_folder
from antiphon.kernels import weights
from antiphon.kernels.packing import Allocate, blank
from antiphon.kernels.weights import PackedLinear

logger = logging.getLogger(__name__)

VARIABLE = "ANTIPHON_WEIGHT_CACHE"
_VERSION = 1  # Raise it when rounding or layout changes in a way that the constants below do not show.
_LAYOUT = weights.PANEL, weights.GROUP, weights.DEPTH_STEP, weights.NIBBLE_SHIFTS, weights.SCALE_FLOOR
_SMALLEST_SOURCE = 64 * 2**20  # Less is quantised in a moment.
_MOST_BYTES = 64 * 2**30
_SPARE_DISK_BYTES = 10 * 2**30
_MARK = "sources.json"  # Nothing is removed but folders that hold one.


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _stamp(path: Path) -> list[object]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ino]


def _checksum(shape: str, values: Tensor, scales: Tensor) -> str:
    return str(zlib.crc32(values.numpy().data, zlib.crc32(scales.numpy().data, zlib.crc32(shape.encode()))))


def _is_current(mark: Path) -> bool:
    try:
        return all(_stamp(Path(stamp[0])) == stamp for stamp in json.loads(mark.read_bytes()))
    except (OSError, ValueError):
        return False


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


class WeightCache:
    """A start never depends on it: what cannot be read is made again, and what cannot be written is not."""

    def __init__(self, root: Path, paths: Sequence[Path], bits: int) -> None:
        self._sources = [_stamp(path) for path in paths]
        self._folder = root / f"int{bits}-{_digest([_VERSION, _LAYOUT, self._sources])}"
        self._is_writable = True
        self._others: list[Path] | None = None  # Least recently used first; listed at the first write
        self._used = 0
        with suppress(OSError):
            os.utime(self._folder / _MARK)

    @classmethod
    def of(cls, paths: Sequence[Path], bits: int) -> "WeightCache | None":
        if os.environ.get(VARIABLE) == "off" or sum(path.stat().st_size for path in paths) < _SMALLEST_SOURCE:
            return None
        return cls(cache_folder() / "weights", paths, bits)

    def fetch(self, key: object, allocate: Allocate, make: Callable[[], PackedLinear]) -> PackedLinear:
        path = self._folder / f"{_digest(key)}.safetensors"
        try:
            return self._read(path, allocate)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            logger.warning("%s is damaged (%s), and is being made again", path, error)
        linear = make()
        if self._is_writable:
            try:
                self._write(path, linear)
            except (OSError, SafetensorError) as error:
                self._is_writable = False
                logger.warning("No more quantised weights are kept in %s: %s", self._folder.parent, error)
        return linear

    def _read(self, path: Path, allocate: Allocate) -> PackedLinear:
        with safe_open(path, "pt") as file:
            notes, values, scales = file.metadata() or {}, *map(file.get_tensor, ("values", "scales"))
        if _checksum(notes["shape"], values, scales) != notes["checksum"]:
            raise ValueError("its checksum is wrong")
        outputs, inputs, bits, group = json.loads(notes["shape"])
        linear = blank(len(values), outputs, inputs, bits, group, allocate)
        linear.values.copy_(values.view(linear.values.dtype))
        linear.scales.copy_(scales.view(linear.scales.dtype))
        return linear

    def _write(self, path: Path, linear: PackedLinear) -> None:
        values, scales = linear.values.cpu(), linear.scales.cpu()
        self._make_room(values.nbytes + scales.nbytes)
        shape = json.dumps([linear.outputs, linear.inputs, linear.bits, linear.group])
        notes = {"shape": shape, "checksum": _checksum(shape, values, scales)}
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            save_file({"values": values, "scales": scales}, partial, notes)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _begin(self) -> list[Path]:
        root = self._folder.parent
        logger.info("Keeping quantised weights in %s (%s=off prevents it)", root, VARIABLE)
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / _MARK).write_text(json.dumps(self._sources))
        for left_over in self._folder.glob("*.partial"):  # By a start that was killed
            left_over.unlink(missing_ok=True)
        marks = sorted(root.glob(f"int[48]-*/{_MARK}"), key=lambda mark: mark.stat().st_mtime)
        others = []
        for mark in marks:
            if _is_current(mark):
                self._used += _bytes_in(mark.parent)
                others.append(mark.parent)
            else:  # Its checkpoint has changed or gone.
                shutil.rmtree(mark.parent, ignore_errors=True)
        return [folder for folder in others if folder != self._folder]

    def _make_room(self, size: int) -> None:
        if self._others is None:
            self._others = self._begin()
        self._used += size
        while self._used > _MOST_BYTES and self._others:
            oldest = self._others.pop(0)
            self._used -= _bytes_in(oldest)
            shutil.rmtree(oldest, ignore_errors=True)
        if self._used > _MOST_BYTES:
            raise OSError(f"it holds its limit of {_MOST_BYTES // 2**30} GiB")
        if shutil.disk_usage(self._folder).free - size < _SPARE_DISK_BYTES:
            raise OSError(f"its disk would have under {_SPARE_DISK_BYTES // 2**30} GiB free")
