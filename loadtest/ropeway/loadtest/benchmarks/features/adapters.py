"""What LoRA adapters cost: to the requests that use them, and to those that do not."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from safetensors.torch import save_file

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Call, Figures
from ropeway.worker.loading.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ropeway.worker.models.config import read_config

_CLIENTS, _ADAPTERS, _RANK, _TOKENS = 16, 8, 16, 128


async def adapters(bench: Bench) -> Figures:
    """16 clients, with 128 tokens in and 128 out, on eight adapters of rank 16 that update every linear layer."""
    names = [f"adapter-{number}" for number in range(_ADAPTERS)]
    tokens = max(2, round(_TOKENS * bench.scale))
    with tempfile.TemporaryDirectory() as root:
        for seed, name in enumerate(names):
            _save_random_adapter(Path(bench.model), Path(root, name), seed)
        async with bench.servers([], [f"--lora={name}={root}/{name}" for name in names]) as (plain, with_adapters):
            sides = {
                "no --lora": (plain, [""]),
                "base model beside adapters": (with_adapters, [""]),
                "eight adapters": (with_adapters, names),
            }
            whole, decoding = np.zeros((2, len(sides), bench.rounds))
            for turn in range(bench.rounds):
                for side in np.roll(range(len(sides)), turn):
                    stub, chosen = list(sides.values())[side]
                    began = time.perf_counter()
                    calls = await asyncio.gather(
                        *(
                            Call().run(stub, bench.prompt(_TOKENS), tokens, chosen[at % len(chosen)])
                            for at in range(_CLIENTS)
                        )
                    )
                    whole[side, turn] = _CLIENTS * tokens / (time.perf_counter() - began)
                    decoding[side, turn] = _CLIENTS / median(gap for call in calls for gap in np.diff(call.times))
                print(f"Round {turn + 1}:", *(f"{value:.1f}" for value in whole[:, turn]), file=sys.stderr)
    figures = {"no --lora, tokens/s": median(whole[0])}
    for side, name in list(enumerate(sides))[1:]:
        figures[f"{name} / no --lora"] = median(whole[side] / whole[0])
        figures[f"{name} / no --lora, decoding only"] = median(decoding[side] / decoding[0])
    return figures


def _save_random_adapter(model: Path, folder: Path, seed: int) -> None:
    """It is for a model with Llama's modules, and is in float32, as PEFT saves one."""
    config, generator = read_config(model), torch.Generator().manual_seed(seed)
    names, hidden, inner = config.names, config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    shapes = dict(zip(names.qkv, [(queries, hidden), (keys, hidden), (keys, hidden)], strict=True))
    shapes |= dict.fromkeys(names.up, (inner, hidden))
    shapes |= {names.attention_out: (hidden, queries), names.down: (hidden, inner)}
    tensors = {}
    for layer in range(config.layers):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.{names.prefix}{names.layers}.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(_RANK, inputs, generator=generator)
            tensors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(outputs, _RANK, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))
