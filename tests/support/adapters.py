"""Random LoRA adapters, made and saved by PEFT."""

import warnings
from copy import deepcopy

import torch


def save_adapter(folder, model, seed=0, spread=0.1, **settings):
    """Returns PEFT's model, which is the oracle. `model` is left as it is."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # It corrects fan_in_fan_out for GPT-2, and says so.
        tuned = get_peft_model(deepcopy(model), LoraConfig(**{"target_modules": linear_modules(model)} | settings))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=spread)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned.eval()


def linear_modules(model):
    kinds = "Linear", "Conv1D"
    return [name for name, each in model.named_modules() if type(each).__name__ in kinds and name != "lm_head"]
