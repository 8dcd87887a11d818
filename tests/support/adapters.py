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


def save_table_adapter(folder, base, vocab_size=None, dtype=torch.float32, seed=0, embeddings="auto", **settings):
    """Resize the model in the folder `base`, change all that PEFT would train, and save as a trainer does.

    Returns the model that PEFT loads from those files, in float32.
    """
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    def resized(dtype):
        model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # It warns of tied tables, and says when it saves them.
        tuned = get_peft_model(resized(dtype), LoraConfig(**deepcopy(settings)))
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        tuned.save_pretrained(folder, save_embedding_layers=embeddings)
        return PeftModel.from_pretrained(resized(torch.float32), folder)


def linear_modules(model):
    kinds = "Linear", "Conv1D"
    return [name for name, each in model.named_modules() if type(each).__name__ in kinds and name != "lm_head"]
