"""Which devices there are, and opening one by its name."""

from dataclasses import dataclass

from aiotensor._native.devices import cpu, emulated
from aiotensor._native.devices.device import Backend


@dataclass(frozen=True, slots=True)
class Device:
    """A device that a Runtime can be opened on."""

    name: str
    description: str

    def __str__(self) -> str:
        return self.name


def devices() -> list[Device]:
    """The devices of this machine."""
    return [
        Device("cpu", "host memory, serving as both copies"),
        Device("emulated", "a second host pool, for finding sync mistakes"),
    ]


def open_backend(device: str | Device) -> Backend:
    if not isinstance(device, str | Device):
        raise TypeError(f"Runtime: device must be a name or one of at.devices(), got {device!r}")
    name = str(device)
    if name in ("auto", "cpu"):
        return cpu.open_device()
    if name == "emulated":
        return emulated.open_device()
    raise ValueError(f"Runtime: unknown device {name!r}; use 'auto', 'cpu' or 'emulated'")
