"""Each release's checkpoint loads and resumes. The files and the expected losses came from that release."""

import json
import shutil

import pandas as pd
import pytest

import minigpt

from support.paths import RELEASED_DIRECTORY

pytestmark = pytest.mark.parametrize(
    "release", sorted(path.parent for path in RELEASED_DIRECTORY.glob("*/checkpoint")), ids=lambda p: p.name
)


def test_released_checkpoint_generates_its_training_text(release):
    assert "".join(minigpt.generate(release / "checkpoint", "the cat", tokens=4, temperature=0)) == " sat"


@pytest.mark.parametrize("has_text_option", [True, False])
def test_released_checkpoint_resumes_with_its_release_losses(release, has_text_option, text_file, tmp_path):
    """The first new loss depends on the weights, and the later ones also on AdamW's moments."""
    output_directory = shutil.copytree(release / "checkpoint", tmp_path / "run")
    options = {"text": text_file} if has_text_option else {}
    if not has_text_option:  # the release stored an absolute path, which the committed copy shortens
        index_file = output_directory / "checkpoint.json"
        index = json.loads(index_file.read_bytes())
        index["recipe"]["text"] = str(text_file)
        index_file.write_text(json.dumps(index))
    expected = pd.read_csv(release / "resumed-loss.csv")
    result = minigpt.train(output_directory, resume=True, steps=len(expected), **options)
    pd.testing.assert_frame_equal(pd.read_csv(output_directory / "loss.csv"), expected, rtol=1e-4)
    assert result.loss == pytest.approx(expected["loss"].iloc[-1], rel=1e-4)
