"""Embedding models and a reranker from the hub, through one server, against sentence-transformers in float32."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import running

from ropeway.hub.download import model_folder
from ropeway.protos import inference_pb2 as api

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "ibm-granite/granite-embedding-30m-english",
    "ibm-granite/granite-embedding-small-english-r2",  # It is a ModernBERT.
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOLERANCE = 0.002
LONG = "The cabin left the valley station, crossed the second pylon and stopped. " * 60  # Over 512 tokens.
TEXTS = [
    "A cable car carries skiers to the summit.",
    "",
    "  Spaces, TABS\tand\nLINES around it \n",
    "Le téléphérique monte jusqu'au sommet 🚡",
    "缆车把滑雪者送到山顶。Канатная дорога ведёт на вершину.",
    "It names [SEP], </s> and <pad> within its text.",
    LONG,
]
AS_IN_FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


@pytest.fixture(scope="module")
def server():
    with running("serve", *EMBEDDERS, RERANKER, "--device", "cpu", "--threads", 1) as server:
        yield server


def folder_of(model):
    return str(model_folder(model, text=True, weights=True))


@pytest.mark.parametrize("model", EMBEDDERS)
def test_vectors_are_those_of_sentence_transformers_alone_and_together(server, model):
    def embed(texts):
        response = server.stub.Embed(api.EmbedRequest(model=model, texts=texts, truncation={}), timeout=200)
        return np.array([each.values for each in response.embeddings], dtype=np.float32)

    together = embed(TEXTS)

    expected = SentenceTransformer(folder_of(model), **AS_IN_FLOAT32).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(together, expected, atol=TOLERANCE, rtol=0)
    np.testing.assert_array_equal(together, np.concatenate([embed([text]) for text in TEXTS]))


@pytest.mark.parametrize("query", ["How do skiers reach the top?", LONG], ids=["short", "long"])
def test_scores_are_those_of_sentence_transformers(server, query):
    documents = TEXTS if query != LONG else [TEXTS[0], LONG]
    request = api.RerankRequest(model=RERANKER, query=query, documents=documents, truncation={})
    results = sorted(server.stub.Rerank(request, timeout=200).results, key=lambda each: each.index)

    expected = CrossEncoder(folder_of(RERANKER), **AS_IN_FLOAT32).predict([(query, each) for each in documents])
    np.testing.assert_allclose([each.score for each in results], expected, atol=TOLERANCE, rtol=0)
