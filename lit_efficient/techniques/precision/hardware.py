"""What precision a device is built for. torch's ``is_bf16_supported`` also says yes where bf16 is slowly emulated."""

from dataclasses import dataclass
from typing import Literal

import torch

Mode = Literal["32-true", "bf16-mixed", "16-mixed"]

_AMD_WITHOUT_BF16 = ("gfx900", "gfx906", "gfx10")
_AMD_WITH_FLOAT8 = ("gfx942", "gfx95", "gfx12")


@dataclass(frozen=True)
class Hardware:
    name: str
    mode: Mode
    reason: str
    has_float8: bool = False


def inspect_hardware(device: torch.device) -> Hardware:
    if device.type == "cuda":
        return _gpu(device)
    if device.type != "cpu":
        return Hardware(f"this {device.type} device", "32-true", "is not known to be faster in 16 bits")
    abilities = torch.cpu.get_capabilities()
    if not any(map(abilities.get, ("avx512_bf16", "amx_bf16", "bf16"))):
        return Hardware("this CPU", "32-true", "has no bf16 instructions, so 16 bits would be many times slower")
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return Hardware("this CPU", "32-true", "runs without oneDNN, so 16 bits would be many times slower")
    return Hardware("this CPU", "bf16-mixed", "has bf16 instructions")


def _gpu(device: torch.device) -> Hardware:
    name = torch.cuda.get_device_name(device)
    if torch.version.hip:
        design = torch.cuda.get_device_properties(device).gcnArchName
        has_bf16 = not design.startswith(_AMD_WITHOUT_BF16)
        has_float8 = design.startswith(_AMD_WITH_FLOAT8)
    else:
        capability = torch.cuda.get_device_capability(device)
        has_bf16 = capability >= (8, 0)
        has_float8 = capability >= (8, 9)
    if has_bf16:
        return Hardware(name, "bf16-mixed", "has bf16 units", has_float8)
    return Hardware(name, "16-mixed", "has no bf16 units; a gradient scaler keeps fp16 from underflowing")
