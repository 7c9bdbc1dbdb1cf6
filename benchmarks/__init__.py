"""Speed and quality measurements. Run each from the checkout as `python -m benchmarks.NAME`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))  # The package need not be installed.

import antiphon  # noqa: F401  # It turns onnxruntime's telemetry off, so it comes before any peer.
