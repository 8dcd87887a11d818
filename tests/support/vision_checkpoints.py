"""Tiny whole checkpoints of the models that take images, saved as transformers saves real ones."""

import json
from copy import deepcopy

import numpy as np
import torch
from checkpoints import BOS, EOS, edit_json, save_byte_tokenizer
from families import DELTA_NET, QWEN_EXPERTS, SLIDING_FIRST, WINDOW
from tokenizers import Tokenizer

VISION_FAMILIES = ("idefics3", "gemma3", "qwen3_5", "gemma4")
# In every family these follow the byte tokenizer's ids. Idefics3 has START on both sides, and END after a turn.
IMAGE, START, END = 258, 259, 260
VOCAB = 320

_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
# Like real towers' heads of 72, these heads of 24 fill no whole vector. No width is a power of two.
_TOWER = {"hidden_size": 48, "intermediate_size": 88, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_QWEN_ROPE = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN = {
    "text_config": DELTA_NET | {"rope_parameters": {"rope_type": "default"} | _QWEN_ROPE},
    "vision_config": {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25},
    "image_token_id": IMAGE,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
    "video_token_id": END + 1,
}
_IDEFICS = {
    "text_config": {"model_type": "llama"},
    "vision_config": _LAYERS | {"image_size": 24},
    "image_token_id": IMAGE,
    "scale_factor": 2,
}
_CONFIGS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": {
        "text_config": WINDOW | SLIDING_FIRST | {"head_dim": 32, "query_pre_attn_scalar": 50},
        "vision_config": _LAYERS | {"image_size": 32, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN
    | {"text_config": _QWEN["text_config"] | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}},
    "gemma4": {
        "text_config": WINDOW
        | SLIDING_FIRST
        | {"head_dim": 32, "global_head_dim": 64, "use_bidirectional_attention": "vision"}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
        "vision_config": _LAYERS
        | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 210}
        | {"use_clipped_linears": True, "standardize": True},
        "image_token_id": IMAGE,
        "boi_token_id": START,
        "eoi_token_id": END,
        "video_token_id": END + 1,
        "audio_token_id": END + 2,
    },
}
_TILES = _COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
_NATIVE = _COLOURS | {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}}
# The class of each image processor, its settings, and those of the processor around it.
_PROCESSORS = {
    "idefics3": ("Idefics3", _TILES, {"image_seq_len": 9}),
    "smolvlm": ("SmolVLM", _TILES, {"image_seq_len": 9}),
    "gemma3": ("Gemma3", _COLOURS | {"size": {"height": 32, "width": 32}}, {"image_seq_length": 16}),
    "qwen3_5": ("Qwen2VL", _NATIVE, {}),
    "qwen3_5_moe": ("Qwen2VL", _NATIVE, {}),
    "gemma4": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, {}),
}
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
# The tokens from IMAGE on, and what a chat template writes for an image.
_TOKENS = {
    "idefics3": (_IDEFICS_TOKENS, "<image>"),
    "smolvlm": (_IDEFICS_TOKENS, "<image>"),
    "gemma3": (["<image_soft_token>", "<start_of_image>", "<end_of_image>"], "<start_of_image>"),
    "qwen3_5": (_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "qwen3_5_moe": (_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma4": (["<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>"], "<|image|>"),
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_vision_model(folder, family, text=None, vision=None, **changes):
    """Return the model as transformers loads it back, in float32. `text` and `vision` change those two configs."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = deepcopy(_CONFIGS[family]) | changes
    settings["text_config"] = _TEXT | settings["text_config"] | (text or {})
    settings["vision_config"] = _TOWER | settings["vision_config"] | (vision or {})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    for name, tensor in model.state_dict().items():
        _randomize(family, name, tensor)
    model.to(torch.bfloat16).save_pretrained(folder)
    _save_processor(folder, family)
    _save_tokenizer(folder, family)
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def image_processor_of(folder):
    """Return transformers' image processor for a folder, in the form that needs Pillow and not torchvision."""
    import transformers

    name = _PROCESSORS[json.loads((folder / "config.json").read_text())["model_type"]][0]
    return getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)


def noise_pixels(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def _randomize(family, name, tensor):
    if name.endswith(("put_min", "put_max")):  # Gemma 4's bounds, near enough that they clip.
        tensor.uniform_(1.5, 2.5).mul_(-1 if name.endswith("min") else 1)
        return
    is_gain = tensor.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
    in_tower = "vision" in name or "visual" in name
    is_stored_less_one = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name and not in_tower
    tensor.normal_(mean=is_gain and not is_stored_less_one, std=0.15)
    if name.endswith("A_log"):  # A recurrent state then lasts for tens of tokens, as a trained one does.
        tensor -= 3


def _save_processor(folder, family):
    name, image_settings, settings = _PROCESSORS[family]
    edit_json(folder / "preprocessor_config.json", image_processor_type=f"{name}ImageProcessor", **image_settings)
    edit_json(folder / "processor_config.json", **settings)


def _save_tokenizer(folder, family):
    tokens, image = _TOKENS[family]
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=_TEMPLATE.replace("IMAGE", image))
