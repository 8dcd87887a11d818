from click.testing import CliRunner
from PIL import Image
from vision_checkpoints import noise_pixels, save_vision_model

from ropeway.loadtest.benchmarks.images.command import main


def test_both_contenders_are_asked_the_same_and_ropeway_is_asked_again(tmp_path):
    save_vision_model(tmp_path / "model", "idefics3")
    Image.fromarray(noise_pixels(30, 50)).save(tmp_path / "picture.jpg")
    flags = [f"--model={tmp_path}/model", f"--image={tmp_path}/picture.jpg", "--rounds=2", "--max-tokens=3"]

    result = CliRunner().invoke(main, flags, catch_exceptions=False)

    assert result.exit_code == 0, result.output
    lines = (line for line in result.stdout.splitlines() if line.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    theirs, ours, again = (dict(zip(header, row, strict=True)) for row in rows)
    assert ours["Prompt tokens"] == theirs["Prompt tokens"] != again["Prompt tokens"]
    assert all(len(row["Each round's answer, s"].split(", ")) == 2 for row in (theirs, ours, again))
    assert "the same answer in 2 of 2 rounds" in result.stdout


def test_a_file_that_is_no_image_is_refused_before_anything_starts(tmp_path):
    (tmp_path / "picture.png").write_text("words")

    result = CliRunner().invoke(main, [f"--image={tmp_path}/picture.png", "--model=none"])

    assert result.exit_code == 1
    assert "cannot read the image" in result.output
