"""Copies to the device that the host does not wait for."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """From a list, an array or a tensor on the host. A plain copy would wait for all work in flight."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
