"""What the API process can know of this machine's GPUs. Only a worker may import torch."""

import os
import shutil
import subprocess


def platform(device: str) -> str:
    if device != "auto":
        return device.partition(":")[0]
    return "cuda" if shutil.which("nvidia-smi") else "cpu"


def gpu_count() -> int:
    if platform("auto") != "cuda":
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and listing.startswith("GPU"):
        return sum(name.strip() not in ("", "-1") for name in visible.split(","))
    return sum(line.startswith("GPU") for line in listing.splitlines())
