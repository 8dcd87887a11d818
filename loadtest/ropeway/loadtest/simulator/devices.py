"""The GPUs that the roofline model knows by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    bytes_per_second: float
    flops: float  # For dense 16-bit matrices.
    memory_bytes: float
    host_bytes_per_second: float = 64e9  # The speed of a swap, and of the host's tier.
    peer_bytes_per_second: float = 450e9  # To other GPUs, in one direction.
    peer_seconds: float = 0.6e-6  # The latency of one step from a GPU to the next.
    disk_bytes_per_second: float = 6e9  # To or from --kv-disk. That is one NVMe drive, or a network of 50 Gb/s.


# These are the makers' peak figures, but the latencies and the disk are assumed. The first three have NVLink.
GPUS = {
    "h100": Device(3.35e12, 989e12, 80 << 30),
    "h200": Device(4.8e12, 989e12, 140 << 30),
    "a100": Device(2.039e12, 312e12, 80 << 30, 32e9, 300e9),
    "l40s": Device(864e9, 362e12, 45 << 30, 32e9, 32e9, 1e-6),
    "l4": Device(300e9, 121e12, 22 << 30, 32e9, 32e9, 1e-6),
}
