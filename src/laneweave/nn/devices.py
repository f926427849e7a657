"""Device selection and capabilities."""

import torch

from laneweave.runtime.errors import InputError


def select_device(name: str | None) -> torch.device:
    """Return the device ``name`` after checking that it works. The default is the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"cannot use the device {name!r}: device (--device) must be an available PyTorch device, such as cpu or "
            f"cuda ({str(error).splitlines()[0]})"
        ) from None
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Return whether ``device`` multiplies bfloat16 in hardware. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
