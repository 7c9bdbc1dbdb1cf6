"""What a GPU's memory is divided among, and the counter that checks it."""

import pytest
import torch

from antiphon.kernels.reference import TorchBackend
from antiphon.loader.footprint import Footprint
from antiphon.loader.sizing import plan
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError
from benchmarks.gpu.meta_card import META, meta_card

GB = 10**9


def planned(gigabytes, flags=EngineConfig(), **needs):  # noqa: B008
    """A token takes 100 kB."""
    footprint = Footprint(0, 0, 50_000, 10_000, **needs)
    return plan("it", [footprint], flags, TorchBackend(META, torch.bfloat16), int(gigabytes * GB))[0]


def test_a_model_must_have_room_for_its_peak():
    for needs in {"working_bytes": 2 * GB}, {"media_values": GB}:
        with pytest.raises(LoadError, match=r"needs 2\.5 GB"):
            planned(2, **needs)
    size = planned(2, media_values=GB, media_tokens=10_000)  # A shorter context has smaller pictures.
    assert 1.2 * GB < size.context * (100_000 + 200_000) < 1.6 * GB


def test_speakers_have_what_they_would_use_up_to_half_and_what_the_cache_leaves():
    for speaker, cache, speakers in (GB // 8, 12, 4), (GB, 8, 8):
        size = planned(20.42, speaker_bytes=speaker)
        assert (size.cache_tokens * 100_000 / GB, size.speakers_bytes / GB) == pytest.approx(
            (cache, speakers), 0.01
        )
    size = planned(20.42, EngineConfig(kv_cache_memory_bytes=GB), speaker_bytes=GB)
    assert size.speakers_bytes == pytest.approx(15 * GB, 0.01)


def test_the_card_counts_storage_for_as_long_as_a_view_of_it_lives():
    pytest.importorskip("triton")
    with meta_card(GB) as card:
        for _ in range(2):  # The second time, the results' shapes are remembered.
            whole = torch.empty(1024, device=META)
            view = (whole + 1).add_(1)[:2]
            del whole
            assert (card.held, card.peak, view.tolist()) == (4096, 8192, [0, 0])
            del view
        assert card.held == 0
