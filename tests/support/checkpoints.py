"""Small random models, saved the way transformers saves real ones, and the real one that tests share."""

import json
from copy import deepcopy
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ropeway.hub.download import model_folder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if m.role not in ['user', 'assistant'] %}{{ raise_exception('no role ' + m.role) }}{% endif %}\n"
    "  {% generation %}[{{ m.role }}] {{ m.content | tojson }}{% endgeneration %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
BOS, EOS = 256, 257  # In the byte tokenizer, where every lower id is that byte.


@cache
def smol_folder():
    return model_folder(SMOL, text=True, weights=True)


def edit_json(path, **changes):
    """A value of ... removes its key."""
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def save_llama(folder, **changes):
    return save_model(folder, "llama", **changes)


def save_model(folder, family, dtype=torch.bfloat16, max_shard_size="1GB", **changes):
    """Returns the model as transformers loads it back, in float32."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = {"vocab_size": 258, "num_key_value_heads": 2, "max_position_embeddings": 4096, "eos_token_id": EOS}
    if family == "gpt2":
        shape, settings = {"n_embd": 64, "n_layer": 2, "n_head": 4}, {"vocab_size": 259, "n_positions": 4096}
        settings |= {"bos_token_id": BOS, "eos_token_id": EOS}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings | deepcopy(changes)))
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        is_stored_less_one = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
        torch.nn.init.normal_(parameter, mean=is_gain and not is_stored_less_one, std=0.15)
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):  # These gains scale its scores.
            parameter.data *= len(parameter) ** -0.5
        if name.endswith("A_log"):  # A recurrent state then lasts for tens of tokens, as a trained one does.
            parameter.data -= 3
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.15 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    save_byte_tokenizer(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def add_multi_token_head(folder, imitates=False, prefix="model"):
    """Give a saved Qwen3.5 of two layers a random head, under the names that the released checkpoints have.

    With `imitates`, no layer of either adds anything, so both go by the last token alone and the head is always right.
    """

    def edit(tensors):
        generator = torch.Generator().manual_seed(0)
        final_norm = tensors[f"{prefix}.norm.weight"]
        width = len(final_norm)
        last_layer = {name: each for name, each in tensors.items() if name.startswith(f"{prefix}.layers.1.")}
        shapes = {name.replace(f"{prefix}.layers.1.", "mtp.layers.0."): each.shape for name, each in last_layer.items()}
        shapes |= {f"mtp.{name}.weight": [width] for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        shapes["mtp.fc.weight"] = [width, 2 * width]
        for name, shape in shapes.items():
            tensors[name] = (0.15 * torch.randn(shape, generator=generator)).to(final_norm.dtype)
        if not imitates:
            return
        for name, tensor in tensors.items():
            if any(part in name for part in ("o_proj", "out_proj", "down_proj", "pre_fc_norm_embedding")):
                tensor.zero_()
        tensors["mtp.fc.weight"] = torch.eye(width, 2 * width, dtype=final_norm.dtype)
        tensors["mtp.norm.weight"] = final_norm.clone()

    edit_weights(folder, edit)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)


def save_byte_tokenizer(folder):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    _save(tokenizer, folder)


def save_sentencepiece_tokenizer(folder):
    """Llama 2's kind: a mark for spaces, single bytes for what the vocabulary lacks, and a BOS in front."""
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé", *map("".join, merges)]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    _save(tokenizer, folder)


def _save(tokenizer, folder):
    edit_json(folder / "config.json")
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE, **special
    )
