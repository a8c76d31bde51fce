"""What a runtime reports about itself."""

from dataclasses import dataclass


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 6)
    return f"{nbytes / 1024**power:.4g} {' KMGTPE'[power]}iB" if power else f"{nbytes} B"


@dataclass(frozen=True, slots=True)
class PoolStats:
    """One pool, in bytes. `reserved` includes the cache; `waiting` counts requests that wait at the limit."""

    in_use: int
    reserved: int
    peak: int
    limit: int
    waiting: int


@dataclass(frozen=True, slots=True)
class Stats:
    """A runtime at one moment. `pending` counts operations and leases that have not ended."""

    host: PoolStats
    device: PoolStats
    bytes_to_device: int
    bytes_to_host: int
    pending: int

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("", "in use", "reserved", "peak", "limit", "waiting")]
        for name, pool in (("host", self.host), ("device", self.device)):
            rows.append(
                (name, *map(_size, (pool.in_use, pool.reserved, pool.peak, pool.limit)), str(pool.waiting))
            )
        lines = [f"{name:<6}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows]
        lines.append(
            f"{_size(self.bytes_to_device)} to the device, {_size(self.bytes_to_host)} to the host, "
            f"{self.pending} pending"
        )
        return "\n".join(lines)
