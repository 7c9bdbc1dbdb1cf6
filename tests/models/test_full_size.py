"""With default flags and under load, each large model stays within its card. The meta device stands in."""

import pytest

from benchmarks.gpu.full_size_memory import counted

pytest.importorskip("triton")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "gigabytes", "precision"),
    [
        pytest.param("qwen3-omni", 24, "int4", marks=slow),
        pytest.param("qwen3-omni", 48, "int8", marks=slow),
        pytest.param("qwen3-omni", 80, "none", marks=slow),
        pytest.param("minicpm-o", 24, "int8", marks=slow),
        pytest.param("minicpm-o", 48, "none", marks=slow),
        pytest.param("minicpm-o", 80, "none", marks=slow),
        ("bagel", 24, "int8"),
        pytest.param("bagel", 80, "none", marks=slow),
    ],
)
def test_the_heaviest_requests_fit_together(shared, model, gigabytes, precision):
    speakers = 6 if (model, gigabytes) == ("minicpm-o", 24) else 32  # There, each waits for the last.
    with counted(shared / "models" / model, gigabytes) as served:
        requests = served.heavy_load(pictures=2, speakers=speakers)
        replies = served.all(requests)
    assert [bool(len(each.samples)) for each in replies] == [bool(each.voice) for each in requests]
    assert served.precision == precision and 0.75 * served.card.size < served.card.peak < served.card.size
