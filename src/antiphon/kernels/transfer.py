"""Copies to the device that the host does not wait for."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """From a list, an array or a tensor. A plain copy would wait for all work in flight."""
    tensor = torch.as_tensor(values)
    is_sent = tensor.is_cpu and device.type == "cuda"  # Only the host's memory can be pinned.
    return (tensor.pin_memory() if is_sent else tensor).to(device, non_blocking=True)
