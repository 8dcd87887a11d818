"""A worker's settings. None means that it decides from its device and model."""

from dataclasses import dataclass
from pathlib import Path

GIB = 1 << 30
CUDA_CONTEXT_BYTES = 1 << 30  # An allowance for what a process holds on a GPU outside torch's allocator.
MAX_DEFAULT_SWAP_BYTES = 4 * GIB
DEFAULT_KV_DISK_GIB = 32


@dataclass(frozen=True)
class WorkerSettings:
    device: str = "auto"
    threads: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    cpu_memory_utilization: float = 0.5
    gpu_memory_utilization: float = 0.9
    host_memory_gib: float | None = None
    gpu_memory_gib: float | None = None
    kv_dtype: str = "auto"
    quantize: str | None = None
    prefix_cache: bool = True
    kv_host_gib: float | None = None
    kv_disk: Path | None = None
    kv_disk_gib: float | None = None
    preemption: str = "recompute"
    swap_tokens: int | None = None
    target_itl_ms: float | None = None
    batching: str = "continuous"
    max_batch_delay_ms: float = 50.0
    exact: bool = False
    cuda_graphs: bool = True
    kernel_check: bool = True
    random_weights: bool = False
    priority_ageing: float = 30.0
    stall_timeout: float = 60.0
    drain_timeout: float = 25.0
    max_context_tokens: int | None = None
    speculation: str | None = None
    draft_model: str | None = None  # A worker is given a folder.
    tensor_parallel_size: int = 1
    symmetric_memory: bool = True
    lora: tuple[str, ...] = ()  # Each is NAME=FOLDER_OR_HUB_ID.
    lora_file: Path | None = None
    max_loras: int = 32
    language_model_only: bool = False
    image_cache_tokens: int | None = None

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora or self.lora_file)

    @property
    def kv_disk_bytes(self) -> int:
        return int((self.kv_disk_gib or DEFAULT_KV_DISK_GIB) * GIB)

    def speculation_method(self, device_type: str) -> str:
        """Return "off", "lookup", "mtp" or "draft". No GPU has yet shown that speculation never makes it slower."""
        if self.speculation:
            return self.speculation
        if self.draft_model:
            return "draft"
        return "mtp" if device_type == "cpu" else "off"

    def generation_flag(self) -> str | None:
        """Return a flag that was given, and that only a model which generates text can use."""
        given = {
            "--draft-model": self.draft_model,
            "--speculation": self.speculation not in (None, "off"),
            "--lora": self.lora,
            "--lora-file": self.lora_file,
            "--tensor-parallel-size": self.tensor_parallel_size > 1,
            "--preemption": self.preemption == "swap",
            "--kv-host-gib": self.kv_host_gib,
            "--kv-disk": self.kv_disk,
            "--target-itl-ms": self.target_itl_ms,
            "--batching": self.batching != "continuous",
        }
        return next((flag for flag, is_given in given.items() if is_given), None)

    def conflict(self) -> str | None:
        if self.swap_tokens and self.preemption != "swap":
            return "--swap-tokens needs --preemption swap"
        if self.image_cache_tokens and self.language_model_only:
            return "--image-cache-tokens cannot be used with --language-model-only"
        if self.kv_disk_gib and not self.kv_disk:
            return "--kv-disk-gib needs --kv-disk"
        if (self.kv_host_gib or self.kv_disk) and not self.prefix_cache:
            flag = "--kv-disk" if self.kv_disk else "--kv-host-gib"
            return f"{flag} keeps cached prefixes, so it cannot be used with --no-prefix-cache"
        if self.target_itl_ms and self.batching != "continuous":
            return f"--target-itl-ms sizes the batch as it runs, so it cannot be used with --batching {self.batching}"
        if self.speculation == "draft" and not self.draft_model:
            return "--speculation draft needs --draft-model"
        if self.draft_model and self.speculation not in (None, "draft"):
            return f"--draft-model needs --speculation draft, and not --speculation {self.speculation}"
        return None
