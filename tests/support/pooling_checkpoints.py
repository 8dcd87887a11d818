"""Small random models that embed or score, saved as transformers and sentence-transformers save real ones.

They have the byte tokenizer, which makes `<s> A </s>` of a text, and `<s> A </s> B </s>` of a pair.
"""

import torch
from checkpoints import BOS, EOS, edit_json, save_byte_tokenizer, save_model
from pooling_requests import pooling_request, run_pooling
from tokenizers import AddedToken, Tokenizer, processors

from ropeway.worker.engine import Engine
from ropeway.worker.settings import WorkerSettings

PAD = 258
YES, NO = ord("y"), ord("n")
PAIR_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>verdict:{% endif %}"
)
_SHAPE = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"vocab_size": 259, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_ROBERTA = {"type_vocab_size": 1, "max_position_embeddings": 128 + PAD + 1}
_MODERNBERT = {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 16}
ENCODERS = {  # Each takes 128 tokens.
    "bert": {"max_position_embeddings": 128},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "modernbert": _MODERNBERT | {"max_position_embeddings": 128, "cls_token_id": BOS, "sep_token_id": EOS},
}


def save_encoder(folder, family="bert", labels=None, **changes):
    """Save a plain encoder, which embeds, or with `labels` one that scores. Return it as transformers runs it."""
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    config = AutoConfig.for_model(family, **_SHAPE | _TOKENS | ENCODERS[family] | changes, num_labels=labels or 2)
    torch.manual_seed(0)
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=parameter.ndim == 1 and name.endswith("weight"), std=0.15)
    model.save_pretrained(folder)
    save_pair_tokenizer(folder, token_types=family == "bert")
    return model.eval()


def save_decoder_classifier(folder, family="qwen3", labels=1, **changes):
    from transformers import AutoModelForSequenceClassification

    save_model(folder, family, **changes | _TOKENS)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels, dtype=torch.float32)
    torch.nn.init.normal_(model.score.weight, std=0.15)
    model.save_pretrained(folder)
    save_pair_tokenizer(folder)
    return model


def save_embedder(folder, family="bert", pooling="mean", after=(), include_prompt=True, **settings):
    """Save an encoder or a decoder through sentence-transformers. `after` has the modules that follow its pooling."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    modules = [_transformer(folder, family), Pooling(64, pooling, include_prompt), *after]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


def save_token_reranker(folder, family="qwen3", false_token=NO, **changes):
    """Save a causal model that is scored by two logits after its chat template, as Qwen3-Reranker is."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    save_model(folder, family, torch.float32, **changes | _TOKENS)
    save_pair_tokenizer(folder, chat_template=PAIR_TEMPLATE)
    processing = {"chat_template": {"add_generation_prompt": True}}
    body = Transformer(str(folder), transformer_task="text-generation", processing_kwargs=processing)
    body.max_seq_length = 128
    prompts = {"prompts": {"query": "Is it relevant?"}, "default_prompt_name": "query"}
    model = CrossEncoder(modules=[body, LogitScore(YES, false_token)], device="cpu", **prompts)
    _detach_from_files(model)
    model.save(str(folder), create_model_card=False)
    return model


def save_pair_tokenizer(folder, token_types=False, chat_template=...):
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken("<pad>", special=True)])
    pair = "<s> $A </s> $B:1 </s>:1" if token_types else "<s> $A </s> $B </s>"
    special = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, special)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", *["token_type_ids"] * token_types, "attention_mask"]
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>", model_input_names=names, chat_template=chat_template)


def load_pooling(folder, kernels):
    from ropeway.worker.loading.weights import Safetensors
    from ropeway.worker.models.pooling import load_pooling_model
    from ropeway.worker.models.pooling_config import read_pooling_config

    return load_pooling_model(read_pooling_config(folder), Safetensors, kernels)


def run_packed(model, inputs, first_segments=None, skipped=0, **settings):
    """Return a loaded model's results for lists of token ids, from an engine with these settings."""
    from ropeway.worker.startup.pooling import scheduler_and_runner

    engine = Engine(*scheduler_and_runner(model, WorkerSettings(**settings)), clock=lambda: 0.0)
    request = pooling_request(0, inputs, first_segments or (), skipped)
    return torch.from_numpy(run_pooling(engine, [request])[request.key])


def _transformer(folder, family):
    from sentence_transformers.sentence_transformer.modules import Transformer

    if family in ENCODERS:
        save_encoder(folder, family)
    else:
        save_model(folder, family, torch.float32, **_TOKENS, max_position_embeddings=128)
        save_pair_tokenizer(folder)
    return _detach_from_files(Transformer(str(folder)))


def _detach_from_files(model):
    """The weights are mapped from the file that the model is about to be saved over."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model
