"""Makes the back end that a worker's settings ask for."""

import torch

from ropeway.kernels.interface import Kernels
from ropeway.worker import host
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.devices import resolve_device

_KV_DTYPES = {"auto": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


def choose_kernels(settings: WorkerSettings) -> Kernels:
    """Each back end is imported only if chosen: one needs numba, the other Triton."""
    device = torch.device(resolve_device(settings.device))
    kv_dtype = _KV_DTYPES[settings.kv_dtype]
    if device.type == "cpu":
        from ropeway.kernels.cpu.backend import CpuKernels

        torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need.
        return CpuKernels(settings.threads or host.cores(), kv_dtype=kv_dtype, quantize=settings.quantize)

    from ropeway.kernels.cuda.backend import CudaKernels

    torch.cuda.set_device(device)
    return CudaKernels(
        device, exact=settings.exact, graphs=settings.cuda_graphs, kv_dtype=kv_dtype, quantize=settings.quantize
    )
