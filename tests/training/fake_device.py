"""A fake second device that computes on the CPU, and rejects what CUDA rejects: mixed devices and NumPy conversion."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FAKE_DEVICE = torch.device("cpu", 1)
CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward", "data"}


def flatten_nested(value):
    return [leaf for item in value for leaf in flatten_nested(item)] if isinstance(value, list | tuple) else [value]


def is_on_fake_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_fake_device", False)


def tag_tensors(result):
    for value in flatten_nested(result):
        if isinstance(value, Tensor):
            value.untyped_storage().is_on_fake_device = True
    return result


class FakeDeviceMode(TorchFunctionMode):
    """Tags the storage of the tensors on ``FAKE_DEVICE``, so that views and parameters inherit the tag."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        values = flatten_nested((*args, *kwargs.values()))
        tensors = [value for value in values if isinstance(value, Tensor)]
        devices = [torch.device(v) for v in values if isinstance(v, torch.device | str) and "cpu" in str(v)]
        has_device_input = any(map(is_on_fake_device, tensors))
        if name == "device" and has_device_input:
            return FAKE_DEVICE
        if has_device_input:
            assert name not in ("numpy", "__array__"), "a tensor on the device was converted to NumPy"
            if name in ("__getitem__", "__setitem__"):
                assert is_on_fake_device(args[0]), "a tensor on the CPU was indexed by one on the device"
            elif name not in CROSS_DEVICE_FUNCTIONS:
                assert all(is_on_fake_device(tensor) or not tensor.ndim for tensor in tensors), f"{name} mixes devices"
        result = function(*args, **kwargs)
        if name == "cpu" or devices:
            targets_device = FAKE_DEVICE in devices
            if isinstance(result, Tensor) and is_on_fake_device(result) != targets_device:
                result = result.clone()
            return tag_tensors(result) if targets_device else result
        return tag_tensors(result) if has_device_input and name != "copy_" else result
