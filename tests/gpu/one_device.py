"""A dispatch mode that fails any operation on two devices, which torch's meta kernels often let pass."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_TRANSFERS = {torch.ops.aten.copy_, torch.ops.aten._to_copy}
# Beside the pointwise operations, CUDA lets these take a number that is in a tensor on the host.
_TAKE_NUMBERS = {torch.ops.aten.fill_, torch.ops.aten.index_put_, torch.ops.aten.masked_fill_}


class TwoDevices(AssertionError):
    pass


def check_launch(name, arguments, takes_numbers=False):
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    held = [each for each in tensors if not (takes_numbers and each.is_cpu and each.dim() == 0)]
    if len({each.device for each in held}) > 1:
        raise TwoDevices(f"{name} was given {[(str(each.device), *each.shape) for each in tensors]}")


class OneDevice(TorchDispatchMode):
    """It is stricter than CUDA in one thing: an index on the host, which there makes the host wait."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kind = operation.overloadpacket
        if kind not in _TRANSFERS:
            takes_numbers = torch.Tag.pointwise in operation.tags or kind in _TAKE_NUMBERS
            check_launch(operation, (args, kwargs), takes_numbers)
            if operation._schema.is_mutable and args and isinstance(args[0], Tensor) and args[0].is_cpu:
                check_launch(operation, (args, kwargs))  # What is written to is no mere number.
        return operation(*args, **kwargs or {})


class AttentionOnOneDevice(TorchFunctionMode):
    """A `meta_card` answers for attention itself, so no dispatch mode sees it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            check_launch(function.__name__, (args, kwargs))
        return function(*args, **kwargs or {})
