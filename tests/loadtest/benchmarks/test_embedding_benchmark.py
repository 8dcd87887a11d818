import json

import pytest
from click.testing import CliRunner
from pooling_checkpoints import save_embedder

from ropeway.loadtest.benchmarks.embeddings.command import main
from ropeway.loadtest.benchmarks.embeddings.passages import read_passages


@pytest.fixture
def passages(tmp_path):
    """Some are longer than a model's limit."""
    path = tmp_path / "passages.txt"
    path.write_text("\n\n".join(f"Cabin {number} " + "climbs the hill. " * number**2 for number in range(10)))
    return path


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--rounds=2"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    lines = (line for line in result.stdout.splitlines() if line.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_table_has_each_round_and_how_far_each_contender_is_from_sentence_transformers(tmp_path, passages):
    save_embedder(tmp_path / "model")

    rows = run(passages, "--model", tmp_path / "model", "--texts=40")

    assert list(rows) == ["ropeway", "ropeway, int8", "sentence-transformers"]
    assert all(len(row["Each round"].split(", ")) == 2 for row in rows.values())
    assert rows["sentence-transformers"]["÷ the faster library"] == "1.00"
    assert float(rows["ropeway"]["Largest difference"]) < 1e-4 < float(rows["ropeway, int8"]["Largest difference"])
    assert float(rows["ropeway, int8"]["Least cosine"]) > 0.99


def test_onnx_runtime_computes_the_vectors_that_the_others_do(passages):
    pytest.importorskip("onnxruntime")

    rows = run(passages, "--texts=5")

    assert float(rows["ONNX Runtime"]["Largest difference"]) < 1e-4
    assert float(rows["ropeway"]["Largest difference"]) < 1e-4


def test_each_line_of_a_record_is_a_passage_and_a_short_file_is_repeated(tmp_path):
    path = tmp_path / "passages.jsonl"
    path.write_text(json.dumps({"text": "a\n\nb"}) + "\n\n" + json.dumps({"prompt": "c"}))

    assert sorted(read_passages(path, 6)) == list("aabbcc")


@pytest.mark.parametrize(("content", "message"), [(b"\n", "no passages"), (b"\xff", "UTF-8"), (b"[1]", "JSON Lines")])
def test_a_file_without_passages_is_refused_before_anything_starts(tmp_path, content, message):
    path = tmp_path / "passages.jsonl"
    path.write_bytes(content)

    result = CliRunner().invoke(main, [str(path), "--model=none"])

    assert result.exit_code == 1
    assert message in result.output
