import subprocess
import sys

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from antiphon.media.smart_turn import features


@pytest.mark.parametrize("seconds", [1, 9])
def test_the_features_are_those_that_the_network_was_trained_on(seconds):
    times = np.arange(16_000 * seconds) / 16_000
    samples = (np.sin(900 * times**2) / 4 + np.random.default_rng(0).normal(0, 0.01, len(times))).astype("f4")
    last = np.pad(samples, (128_000, 0))[-128_000:]
    extractor = WhisperFeatureExtractor(chunk_length=8)
    [expected] = extractor(last, sampling_rate=16_000, do_normalize=True).input_features
    np.testing.assert_allclose(features(samples), expected, atol=1e-3)


def test_another_file_is_refused_at_the_start(tiny_llama, tmp_path):
    (path := tmp_path / "turns.onnx").write_text("No network")
    command = [sys.executable, "-m", "antiphon", "serve", tiny_llama, "--port", "0", "--turn-model", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode
    assert "is not Smart Turn v3" in result.stderr
    assert "Traceback" not in result.stderr
