"""Internal: reads how a model's folder turns a text into a vector or a score, as sentence-transformers does.

Routers and workers both read it, and neither needs torch or the weights to do so.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ropeway.protos.errors import StartupError
from ropeway.protos.pipeline_modules import (
    MODULES,
    JsonFile,
    Module,
    Step,
    pooling_modes,
    read_modules,
    read_step,
    width_after,
)

ROBERTAS = ("roberta", "xlm-roberta", "camembert")  # Their positions begin after the padding token's id.
ENCODERS = ("bert", *ROBERTAS, "modernbert")
MODEL_SETTINGS = "config_sentence_transformers.json"
# The first of these that a folder has counts.
TRANSFORMER_SETTINGS = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta"))
_OTHER_TASKS = re.compile("TokenClassification|QuestionAnswering|MultipleChoice")
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}


@dataclass(frozen=True)
class Head:
    """What a worker makes of the last layer's states. It has `pooling`, or `score_tokens`, or is the classifier."""

    width: int  # Of its result: a vector's dimensions, or the number of labels.
    pooling: tuple[str, ...] = ()  # sentence-transformers' names of the modes, whose results lie side by side.
    steps: tuple[Step, ...] = ()  # They follow the pooling.
    score_tokens: tuple[int, ...] = ()  # The score is the first one's logit, less that of any second.

    @property
    def is_classifier(self) -> bool:
        return not self.pooling and not self.score_tokens

    def settings(self) -> dict[str, Any]:
        """Return what decides its results, other than weights. The keys are a stored format, for fingerprints."""
        return {
            "result width": self.width,
            "pooling": list(self.pooling),
            "modules after pooling": [step.description() for step in self.steps],
            "scored tokens": list(self.score_tokens),
        }


@dataclass(frozen=True)
class Template:
    """Says that inputs go through the tokenizer's chat template, and then get no other special tokens.

    A text is a `user` message, and a pair is a `query` and a `document` message. A prompt is a `system` message before
    them. Truncation keeps the tokens that the template puts after the last message.
    """

    structured: bool = False  # Whether a message's content is a list of typed parts, and not a string.
    variables: dict[str, Any] = field(default_factory=dict)  # Such as add_generation_prompt, which is otherwise false.


@dataclass(frozen=True)
class Pipeline:
    task: Literal["embed", "score"]
    head: Head
    max_tokens: int  # Of one input, with its prompt and special tokens.
    max_query_tokens: int  # This and the next replace it for a text that is embedded as a query or a document.
    max_document_tokens: int
    prompts: dict[str, str] = field(default_factory=dict)  # By name. One goes before a text, or before a pair's query.
    default_prompt_name: str | None = None
    include_prompt: bool = True  # Whether the prompt's tokens are pooled.
    lower_case: bool = False  # Whether a Lowercase normalizer goes before the tokenizer's own, if that has none.
    template: Template | None = None
    dimensions: int | None = None  # How many are kept by default. The vector is not normalised again.
    activation: str = "identity"  # Of a score: identity, sigmoid or tanh.


def read_pipeline(folder: Path) -> Pipeline | None:
    """Return None for a model that generates text. Raise `StartupError` for whatever would be computed wrongly."""
    config = JsonFile.read(folder, "config.json")
    modules = read_modules(folder)
    if not modules:
        return _of_plain_checkpoint(folder, config)
    model = JsonFile.read(folder, MODEL_SETTINGS, optional=True)
    model.require("model_type", "SentenceTransformer", "CrossEncoder")
    scores = model.get("model_type", str) == "CrossEncoder"
    if len(modules) == 1 and not scores and _classifies(config):
        return _of_plain_checkpoint(folder, config)
    name = next((name for name in TRANSFORMER_SETTINGS if (folder / name).exists()), TRANSFORMER_SETTINGS[0])
    transformer = JsonFile.read(folder, name, optional=True)
    head = _head(folder, config, transformer, modules[1:], scores)
    limit = _max_tokens(folder, config, transformer)
    pipeline = Pipeline(
        "score" if scores else "embed",
        head,
        max_tokens=limit,
        max_query_tokens=_max_tokens(folder, config, transformer, "query_length"),
        max_document_tokens=_max_tokens(folder, config, transformer, "document_length"),
        include_prompt=not head.pooling or modules[1].config(folder).get("include_prompt", bool, True),
        lower_case=transformer.get("do_lower_case", bool, False),
        template=_template(transformer),
        dimensions=None if scores else model.optional_size("truncate_dim"),
        activation=_activation(config, model, head) if scores else "identity",
    )
    return _with_prompts(pipeline, model)


def _of_plain_checkpoint(folder: Path, config: JsonFile) -> Pipeline | None:
    """A classifier scores, and any other encoder gives the mean of its states."""
    scores = _classifies(config)
    if not scores and config.values.get("model_type") not in ENCODERS:
        return None
    if not scores and any(map(_OTHER_TASKS.search, _architectures(config))):
        config.refuse("architectures", "a class that embeds a text or scores it as a whole")
    no_settings = JsonFile("", {})
    limit = _max_tokens(folder, config, no_settings)
    tokenizer = JsonFile.read(folder, "tokenizer_config.json", optional=True)
    has_template = tokenizer.values.get("chat_template") or (folder / "chat_template.jinja").exists()
    head = Head(_labels(config)) if scores else Head(_hidden_size(config), ("mean",))
    pipeline = Pipeline("embed", head, limit, limit, limit, template=Template() if has_template else None)
    if scores:
        return replace(pipeline, task="score", activation=_activation(config, no_settings, head))
    return _with_prompts(pipeline, no_settings)


def _head(folder: Path, config: JsonFile, transformer: JsonFile, modules: list[Module], scores: bool) -> Head:
    _check_transformer(transformer)
    task = transformer.get("transformer_task", str, "feature-extraction")
    kinds = [module.kind for module in modules]
    if scores and task == "sequence-classification" and not kinds:
        return Head(_labels(config))
    if scores and task == "text-generation" and kinds == ["LogitScore"]:
        tokens = modules[0].config(folder)
        true, false = tokens.size("true_token_id", minimum=0), tokens.optional_size("false_token_id", minimum=0)
        return Head(1, score_tokens=(true,) if false is None else (true, false))
    if task != "feature-extraction" or kinds[:1] != ["Pooling"] or (scores and kinds[-1] != "Dense"):
        after = ", ".join(kinds) or "nothing"
        result = "scores" if scores else "one vector for a text"
        raise StartupError(f"{MODULES} has a Transformer for {task} and then {after}, which does not give {result}")
    modes = pooling_modes(modules[0].config(folder))
    steps = tuple(read_step(folder, each, gives_scores=scores and each is modules[-1]) for each in modules[1:])
    return Head(width_after(steps, len(modes) * _hidden_size(config)), modes, steps)


def _check_transformer(transformer: JsonFile) -> None:
    """Refuse the settings that would change the model, its tokens or which of its outputs is used."""
    transformer.require("transformer_task", *_OUTPUTS)
    transformer.require("query_expansion")
    transformer.require("tokenizer_name_or_path")
    output = _OUTPUTS[transformer.get("transformer_task", str, "feature-extraction")]
    for modality in ("text", "message"):
        entry = transformer.within("modality_config").within(modality)
        entry.require("method", "forward")
        entry.require("method_output_name", output)
    for key in ("config_args", "config_kwargs"):
        transformer.within(key).allow_only("trust_remote_code", "use_cache")
    for key in ("model_args", "model_kwargs"):
        transformer.within(key).allow_only("trust_remote_code", "dtype", "torch_dtype", "attn_implementation")
    for key in ("tokenizer_args", "processor_kwargs"):
        transformer.within(key).allow_only("trust_remote_code", "model_max_length", "padding_side", "use_fast")
    processing = transformer.within("processing_kwargs")
    processing.within("common").allow_only()
    processing.within("text").allow_only("max_length", "padding", "pad_to_multiple_of", "truncation")
    processing.within("text").require("truncation", True, "longest_first")


def _max_tokens(folder: Path, config: JsonFile, transformer: JsonFile, own_key: str = "max_seq_length") -> int:
    """Return the first limit that is set, but no more than the model's positions."""
    positions = config.size("max_position_embeddings", config.size("n_positions", 2**31 - 1))
    if config.values.get("model_type") in ROBERTAS:
        positions -= config.size("pad_token_id", 1, minimum=0) + 1
    tokenizers = JsonFile.read(folder, "tokenizer_config.json", optional=True).values.get("model_max_length")
    limits = (
        transformer.within("processing_kwargs").within("text").optional_size("max_length"),
        None if own_key == "max_seq_length" else transformer.optional_size(own_key),
        transformer.within("tokenizer_args").optional_size("model_max_length"),
        transformer.within("processor_kwargs").optional_size("model_max_length"),
        transformer.optional_size("max_seq_length"),
        tokenizers if isinstance(tokenizers, int | float) and tokenizers >= 1 else None,  # It may be 1e30.
    )
    return int(min(next(filter(None, limits), positions), positions))


def _template(transformer: JsonFile) -> Template | None:
    message = transformer.within("modality_config").within("message")
    if not message.values:
        return None
    variables = transformer.within("processing_kwargs").within("chat_template")
    for key in ("chat_template", "max_length", "truncation"):
        variables.require(key)
    variables.require("restore_suffix", True)
    return Template(message.get("format", str) == "structured", variables.values)


def _with_prompts(pipeline: Pipeline, model: JsonFile) -> Pipeline:
    """Every embedding model has a prompt for queries and one for documents, which may be empty."""
    saved = model.within("prompts")
    names = ["query", "document"] if pipeline.task == "embed" else []
    prompts = {name: saved.get(name, str, "") for name in (*names, *saved.values)}
    model.require("default_prompt_name", *prompts)
    return replace(pipeline, prompts=prompts, default_prompt_name=model.get("default_prompt_name", str))


def _activation(config: JsonFile, model: JsonFile, head: Head) -> str:
    """Each generation of sentence-transformers has kept it in another place. The newest counts."""
    places = (
        (model, "activation_fn"),
        (config.within("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    file, key = next(((file, key) for file, key in places if file.get(key, str)), places[0])
    return file.activation(key, "Sigmoid" if head.width == 1 else "Identity", ("Identity", "Sigmoid", "Tanh"))


def _architectures(config: JsonFile) -> list[str]:
    names = config.values.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def _classifies(config: JsonFile) -> bool:
    names = _architectures(config)
    generates = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return not generates and any(name.endswith("ForSequenceClassification") for name in names)


def _labels(config: JsonFile) -> int:
    return config.size("num_labels", len(config.get("id2label", dict, {})) or 2)


def _hidden_size(config: JsonFile) -> int:
    text = config.within("text_config") if config.values.get("text_config") else config
    return text.size("hidden_size", text.optional_size("n_embd"))
