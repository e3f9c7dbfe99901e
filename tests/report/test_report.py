import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from simple_rl import UsageError
from simple_rl.analysis import validation
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.report.dream import write_dream
from simple_rl.report.page import RunSummary, _with_interval, write_report
from tests import probes
from tests.support import episodes, train_tiny


@pytest.mark.parametrize("count", [1, 3, 5, 20])
def test_the_interquartile_mean_and_its_interval(count):
    values = np.random.default_rng(0).exponential(size=count).tolist()
    middle, low, high = _with_interval(values)
    assert middle == pytest.approx(stats.trim_mean(values, 0.25))
    assert min(values) <= low <= middle <= high <= max(values)
    assert (low < high) == (count > 1)


def test_the_error_by_horizon_counts_held_out_steps_alone(finished_run):
    recorded = [each.arrays["observations"] for each in episodes(finished_run)]
    steps = [(x, t) for x in recorded for t in range(len(x) - 1)]
    held = [n // 8 % 8 == 7 for n in range(len(steps))]
    trained_on = {
        (id(x), t + k): x[t + k]
        for (x, t), out in zip(steps, held, strict=True)
        if not out
        for k in (0, 1)
    }
    deviation, expected = np.std(list(trained_on.values()), axis=0), []
    for horizon in range(1, 21):
        changes = [
            (x[t + horizon] - x[t]) / deviation
            for n, (x, t) in enumerate(steps)
            if t + horizon < len(x) and all(held[n : n + horizon])
        ]
        expected += [np.sqrt(np.mean(np.square(changes)))] if changes else []
    _, baseline = validation.validate(TrainedModel(finished_run)).curves["numbers"]
    assert 1 < len(expected) <= 8
    assert baseline.tolist() == pytest.approx(expected, rel=0.03)  # It samples the starts.


def test_without_held_out_steps_no_error_is_shown(tmp_path):
    train_tiny(tmp_path, "world_model/HeldOut.share=0")
    write_report([tmp_path], tmp_path / "report.html")
    assert "no step is held out" in (tmp_path / "report.html").read_text()


def test_clipped_dreams_are_compared_with_clipped_returns(tmp_path):
    train_tiny(tmp_path, "SimPLe.reward_clip=0.25")
    run = RunSummary.read(tmp_path).evidence
    scored = [row for row in run.rows if "return" in row]
    assert [row["clipped_return"] for row in scored] == [row["return"] / 4 for row in scored]
    assert len(scored) == 4
    assert run.real_returns[1] == scored[-1]["return"] / 4


def test_the_page_stands_alone_groups_seeds_and_keeps_names_as_text(finished_run, tmp_path):
    odd = tmp_path / "_<script>$\\x$ & é"
    train_tiny(odd, "Dreams.iterations=2")
    train_tiny(tmp_path / "seed", seed=1)
    write_report([finished_run, odd, tmp_path / "seed"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "_&lt;script&gt;$\\x$ &amp; é" in page
    assert f"{finished_run} and 1 more" in page
    assert "<th>Dreams.iterations</th><th>SimPLe.seed</th></tr>" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(source.startswith("data:") for source in sources)
    pictures = [ElementTree.fromstring(base64.b64decode(x.split(",")[1])) for x in sources[1:]]
    texts = ["".join(picture.itertext()) for picture in pictures]
    assert odd.name in texts[0]
    assert ["nothing changes" in text for text in texts] == [False, True, True, True]


def test_a_dream_is_drawn_and_a_run_without_a_model_says_so(finished_run, tmp_path):
    write_dream(finished_run, tmp_path / "dream.png")
    assert (213, 94, 0) in {
        color for _, color in Image.open(tmp_path / "dream.png").convert("RGB").getcolors(2**24)
    }
    train_tiny(tmp_path / "free", "SimPLe.model=None")
    with pytest.raises(UsageError, match="no trained world model"):
        write_dream(tmp_path / "free", tmp_path / "dream.png")
    write_report([tmp_path / "free"], tmp_path / "report.html")
    assert "No model error is shown" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_images_are_dreamed_as_a_video(tmp_path):
    bindings = "Dreams.iterations=0", "Eval.episodes=0", "SimPLe.n_epochs=1"
    train_tiny(tmp_path / "run", *bindings, env=probes.Dot)
    for name in ("dream.gif", "dream.png"):
        write_dream(tmp_path / "run", tmp_path / name, episodes=1)
    video, strip = Image.open(tmp_path / "dream.gif"), Image.open(tmp_path / "dream.png")
    assert (video.n_frames, strip.width) == (5, 5 * video.width)
    video.seek(3)
    zoom = video.width // 7  # Five pixels and a border.
    top_row = np.asarray(video.convert("RGB"))[zoom, zoom : 6 * zoom : zoom]
    assert top_row.tolist() == [[0, 0, 0]] * 3 + [[255, 0, 0], [0, 0, 0]]
