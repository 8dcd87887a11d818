"""Reads a checkpoint's tensors, one at a time."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.loading.checkpoint_files import INDEX, SHARDS_AND_WHOLE, WHOLE, has_every_shard, weight_map
from ropeway.worker.ranks import ALONE, Ranks

_log = logging.getLogger(__name__)
_COMPILED = "_orig_mod."  # torch.compile adds this to the name of each tensor in the module that it wraps.
# A file stays open for so many bytes for each tensor that it lists, since opening it parses the whole list.
_BYTES_FOR_A_LISTING = 4096
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_FORMATS = {  # As safetensors names them.
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor: ...

    def note(self, name: str, change: str) -> None:
        """Add to the digest that the model does not use a tensor as it is stored, since that changes the answers."""

    def digest(self) -> str:
        """A hash of the tensors read so far, whatever the order and however often each was read."""


class Safetensors:
    """`model.safetensors`, or the shards that its index names. Other files in the folder are ignored.

    A tensor is mapped from its file, so a rank reads only what it takes of it. The digest needs every byte, so the
    ranks take turns to hash the tensors. They must all ask for the same ones, in the same order, and for the digest.
    """

    def __init__(self, folder: Path, ranks: Ranks = ALONE) -> None:
        self._folder = folder
        self._ranks = ranks
        self._hashed_bytes = [0] * ranks.size
        self._names_read: set[str] = set()
        self._tensors_read: dict[str, Any] = {}
        self._files = self._find_files()
        self._listed = Counter(self._files.values())
        self._mapping: tuple[str, Any, int] | None = None  # A file, its handle, and the bytes until it is closed.
        self._stored_names = {_usual_name(name): name for name in self._files}
        self._stored_names |= {name: name for name in self._files if _COMPILED not in name}
        for file in set(self._files.values()):
            self._open(file)  # Fail now, not after loading the shards before it.

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensor(name).shape)

    def read(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise UnsupportedError(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in dtypes:
            raise UnsupportedError(f"{name} is {tensor.dtype}; supported: {', '.join(map(str, dtypes))}")
        if name not in self._names_read:
            self._names_read.add(name)
            self._hash_in_turn(name, tensor)
        return tensor

    def note(self, name: str, change: str) -> None:
        self._tensors_read[f"{name} changed"] = change

    def digest(self) -> str:
        by_rank = self._ranks.collect(self._tensors_read)
        return _digest({name: entry for tensors in by_rank for name, entry in tensors.items()})

    def _hash_in_turn(self, name: str, tensor: Tensor) -> None:
        rank = self._hashed_bytes.index(min(self._hashed_bytes))
        self._hashed_bytes[rank] += tensor.nbytes
        if rank == self._ranks.rank:
            content = xxhash.xxh3_128_hexdigest(tensor.view(-1).view(torch.uint8).numpy().data)
            self._tensors_read[name] = [_FORMATS[tensor.dtype], tensor.shape, content]

    def _tensor(self, name: str) -> Tensor:
        if name not in self._stored_names:
            raise UnsupportedError(f"the checkpoint has no tensor {name}")
        stored_name = self._stored_names[name]
        file = self._files[stored_name]
        if self._mapping is None or self._mapping[0] != file:
            self._mapping = file, self._open(file), _BYTES_FOR_A_LISTING * self._listed[file]
        _, handle, bytes_left = self._mapping
        try:
            tensor: Tensor = handle.get_tensor(stored_name)
        except SafetensorError as error:
            raise UnsupportedError(f"cannot read the tensor {name} from {file}: {error}") from error
        # Once a mapping is closed, a tensor's pages leave our resident memory as soon as it has been packed.
        self._mapping = (file, handle, bytes_left - tensor.nbytes) if tensor.nbytes < bytes_left else None
        return tensor

    def _find_files(self) -> dict[str, str]:
        """Return the file of each tensor. Saving a model whole removes its earlier shards, but not their index."""
        folder = self._folder
        if (folder / INDEX).exists():
            shards = weight_map(folder)
            if not (folder / WHOLE).exists() or WHOLE in shards.values():
                return shards
            if has_every_shard(folder):
                _log.warning(SHARDS_AND_WHOLE, folder)
                return shards
            _log.warning("Serving %s, since shards that %s names are missing", folder / WHOLE, INDEX)
        return dict.fromkeys(self._open(WHOLE).keys(), WHOLE)

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self._folder / file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise UnsupportedError(f"cannot read the weights file {file}: {error}") from error


class RandomWeights:
    """Weights of any shape, made on the device. The same name gives the same values on the same kind of device."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)
        self._tensors_read: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        """Lists the modules of a tied checkpoint of floats. An untied model can still read a head."""
        return name.endswith(".weight") and "lm_head" not in name

    def shape(self, name: str) -> tuple[int, ...]:
        raise NotImplementedError("only quantised checkpoints are asked for shapes")

    def read(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        """The values are scaled so that activations stay near 1, as a trained model's do."""
        self._tensors_read[name] = ["random", shape]
        is_vector = len(shape) == 1
        mean = 1.0 if is_vector and name.endswith(("weight", "scale", "scalar")) else 0.0
        spread = 0.1 if is_vector else shape[-1] ** -0.5
        self._generator.manual_seed(xxhash.xxh32_intdigest(name.encode()))
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        return tensor.normal_(mean, spread, generator=self._generator)

    def note(self, name: str, change: str) -> None:
        self._tensors_read[f"{name} changed"] = change

    def digest(self) -> str:
        return _digest(self._tensors_read)


def _usual_name(stored: str) -> str:
    """BERT's first checkpoints have TensorFlow's names for a LayerNorm's two tensors."""
    name = stored.replace(_COMPILED, "")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _digest(tensors: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(tensors, sort_keys=True).encode())
