import math
from pydoc_data.topics import topics

import pytest
import torch
from checkpoints import save_llama, smol_folder
from click.testing import CliRunner
from tokenizers import Tokenizer

from ropeway.loadtest.benchmarks.perplexity import main, perplexity

TEXT = topics["objects"]


def test_the_command_agrees_with_transformers_over_several_windows(tmp_path):
    model, ids = save_llama(tmp_path), torch.tensor(list(TEXT.encode()[:700]))
    (tmp_path / "text").write_bytes(bytes(ids.tolist()))
    with torch.no_grad():
        logits = torch.cat([model(window[None]).logits[0] for window in ids[:-1].split(300)])
    expected = math.exp(torch.nn.functional.cross_entropy(logits, ids[1:]))

    result = CliRunner().invoke(main, [str(tmp_path), str(tmp_path / "text"), "--context=300", "--device=cpu"])

    baseline, *others = (line.split() for line in result.output.splitlines())
    assert float(baseline[-1]) == pytest.approx(expected, rel=1e-4)
    assert len({baseline[-1], *(words[-2] for words in others)}) == 6
    for *_, measured, ratio in others:
        assert float(ratio[1:]) == pytest.approx(float(measured) / expected, abs=2e-4)


def test_a_text_with_nothing_to_predict_is_refused(tiny, tmp_path):
    (tmp_path / "text").write_text("a")

    result = CliRunner().invoke(main, [str(tiny), str(tmp_path / "text")])

    assert result.exit_code == 1
    assert "needs at least 2" in result.output


def test_each_format_moves_the_real_models_perplexity_by_under_two_percent():
    ids = Tokenizer.from_file(str(smol_folder() / "tokenizer.json")).encode(TEXT).ids[:257]

    baseline, *others = (
        perplexity(smol_folder(), ["--device=cpu", *flags], ids, context=256)
        for flags in ([], ["--quantize=int8"], ["--kv-dtype=int8"])
    )

    for measured in others:
        assert 0 < abs(measured / baseline - 1) < 0.02
