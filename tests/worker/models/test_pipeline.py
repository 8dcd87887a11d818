"""What is read from the folder of a model that embeds or scores, with sentence-transformers as the oracle."""

import json
import shutil

import pytest
from checkpoints import edit_json, save_llama
from pooling_checkpoints import NO, YES, save_embedder, save_encoder, save_token_reranker
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.pipeline import Template, read_pipeline
from ropeway.worker.models.config import read_config
from ropeway.worker.models.pooling_config import read_pooling_config

BODY, MODEL, POOLING = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"
TOKENIZER, DENSE = "tokenizer_config.json", "2_Dense/config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    save_embedder(folder, after=[Dense(64, 32), Normalize()], prompts={"query": "q: ", "topic": "t: "})
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def editing(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def editing_module(index, **changes):
    def edit(folder):
        modules = json.loads((folder / "modules.json").read_text())
        modules[index] |= changes
        (folder / "modules.json").write_text(json.dumps(modules))

    return edit


def keeping_modules(*indexes):
    def edit(folder):
        modules = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([modules[index] for index in indexes]))

    return edit


def as_first_published(folder):
    """The layout of all-MiniLM-L6-v2, with the name that the first RoBERTa models gave their settings."""
    for index, kind in enumerate(["Transformer", "Pooling", "Dense", "Normalize"]):
        editing_module(index, type=f"sentence_transformers.models.{kind}")(folder)
    keeping_modules(0, 1, 3)(folder)
    shutil.rmtree(folder / "3_Normalize")
    (folder / MODEL).unlink()
    (folder / BODY).unlink()
    edit_json(folder / "sentence_roberta_config.json", max_seq_length=75, do_lower_case=True)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    (folder / POOLING).write_text(json.dumps({"word_embedding_dimension": 64, **flags}))


@pytest.mark.parametrize(
    "edit",
    [
        lambda folder: None,
        as_first_published,
        lambda folder: (folder / "modules.json").unlink(),
        editing(TOKENIZER, model_max_length=50),
        editing(BODY, max_seq_length=70.0),
        editing(TOKENIZER, model_max_length=1e30),
        editing(BODY, max_seq_length=60, tokenizer_args={"model_max_length": 40}),
        editing(MODEL, default_prompt_name="topic", truncate_dim=8, prompts={"topic": "t", "passage": None}),
        editing(POOLING, include_prompt=False, pooling_mode=["lasttoken"]),
    ],
)
def test_a_folder_means_what_it_does_to_sentence_transformers(folder, edit):
    edit(folder)
    ours, theirs = read_pipeline(folder), SentenceTransformer(str(folder), device="cpu")

    modes = theirs[1].pooling_mode
    assert (ours.task, ours.template) == ("embed", None)
    assert ours.head.pooling == ((modes,) if isinstance(modes, str) else modes)
    assert [type(step).__name__ for step in ours.head.steps] == [type(each).__name__ for each in list(theirs)[2:]]
    assert (ours.dimensions or ours.head.width) == theirs.get_embedding_dimension()
    assert (ours.prompts, ours.default_prompt_name) == (theirs.prompts, theirs.default_prompt_name)
    assert (ours.max_tokens, ours.lower_case) == (theirs.max_seq_length, theirs[0].do_lower_case)
    assert ours.include_prompt == theirs[1].include_prompt


def test_queries_and_documents_may_have_limits_of_their_own(folder):
    edit_json(folder / BODY, query_length=20, document_length=90)
    ours, theirs = read_pipeline(folder), SentenceTransformer(str(folder), device="cpu")

    lengths = [theirs.preprocess(["a" * 200], task=task)["input_ids"].shape[1] for task in (None, "query", "document")]
    assert [ours.max_tokens, ours.max_query_tokens, ours.max_document_tokens] == lengths


def test_robertas_limit_leaves_out_the_positions_that_no_token_has(tmp_path):
    save_encoder(tmp_path, "roberta")

    assert read_pipeline(tmp_path).max_tokens == read_pooling_config(tmp_path).body.positions == 128


@pytest.mark.parametrize(
    ("labels", "config"),
    [
        (1, {}),
        (3, {}),
        (1, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        (1, {"sentence_transformers": {"activation_fn": "torch.nn.Tanh", "version": "4.1.0"}}),
    ],
)
def test_a_cross_encoder_has_the_activation_that_sentence_transformers_gives_it(tmp_path, labels, config):
    save_encoder(tmp_path / "plain", labels=labels)
    edit_json(tmp_path / "plain/config.json", **config)
    theirs = CrossEncoder(str(tmp_path / "plain"), device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)

    for ours in map(read_pipeline, [tmp_path / "plain", tmp_path / "saved"]):
        assert (ours.task, ours.head.width, ours.max_tokens) == ("score", labels, theirs.max_seq_length)
        assert ours.activation == type(theirs.activation_fn).__name__.lower()


def test_a_causal_reranker_has_its_tokens_and_template(tmp_path):
    save_token_reranker(tmp_path)
    ours = read_pipeline(tmp_path)

    assert (ours.task, ours.head.score_tokens, ours.default_prompt_name) == ("score", (YES, NO), "query")
    assert ours.template == Template(variables={"add_generation_prompt": True})


def test_a_generative_checkpoint_stays_generative(tmp_path):
    save_llama(tmp_path)

    assert read_pooling_config(tmp_path) is None


def test_an_encoder_is_refused_where_text_must_be_generated(saved):
    with pytest.raises(UnsupportedError, match="bert, which does not generate text"):
        read_config(saved)


def tagging_tokens(folder):
    (folder / "modules.json").unlink()
    edit_json(folder / "config.json", architectures=["BertForTokenClassification"])


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (editing_module(2, type="sentence_transformers.models.LSTM"), "LSTM"),
        (editing_module(0, type="custom_st.Transformer"), "custom_st.Transformer"),
        (editing_module(0, path="0_Transformer"), "0_Transformer"),
        (editing_module(2, path="../other"), "../other"),
        (keeping_modules(0, 2), "then Dense"),
        (keeping_modules(0, 1, 1), "a Pooling after"),
        (keeping_modules(), "must begin with a Transformer"),
        (lambda folder: (folder / "modules.json").write_text("{"), "cannot read"),
        (lambda folder: (folder / POOLING).unlink(), POOLING),
        (editing(POOLING, pooling_mode="median"), "median"),
        (editing(POOLING, pooling_mode=["mean", "max"]), "2_Dense takes 64 dimensions"),
        (editing(DENSE, activation_function="torch.nn.Softplus"), "Softplus"),
        (editing(DENSE, module_input_name="token_embeddings"), "token_embeddings"),
        (editing(MODEL, model_type="SparseEncoder"), "SparseEncoder"),
        (editing(MODEL, default_prompt_name="missing"), "missing"),
        (editing(BODY, transformer_task="fill-mask"), "fill-mask"),
        (editing(BODY, max_seq_length="many"), "max_seq_length"),
        (editing(BODY, config_args={"num_hidden_layers": 1}), "num_hidden_layers"),
        (editing(BODY, modality_config={"text": {"method_output_name": "pooler_output"}}), "pooler_output"),
        (editing("config.json", position_embedding_type="relative_key"), "relative_key"),
        (editing("config.json", is_decoder=True), "is_decoder"),
        (editing("config.json", hidden_act="mish"), "mish"),
        (editing("config.json", model_type="mpnet"), "mpnet"),
        (editing("config.json", auto_map={"AutoModel": "modeling.Own"}), "modeling.Own"),
        (editing("config.json", model_type="qwen2", is_causal=False), "is_causal"),
        (tagging_tokens, "BertForTokenClassification"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(folder, edit, named):
    edit(folder)

    with pytest.raises(UnsupportedError, match=named):
        read_pooling_config(folder)
