import numpy as np
import pytest
from scipy import stats

from simple_rl.report.verdict import (
    Evidence,
    _compared,
    against_random,
    trend,
    use_of_model,
    verdict,
)


def history(dreamed, collected, cut=0):
    collect = {"mode": "collect", "steps": 250, "episodes": 1, "steps_in_cut_episodes": cut}
    return [
        *({"mode": "policy", "epoch": n, "dreamed_return": x} for n, x in enumerate(dreamed)),
        *(collect | {"epoch": n, "return": x} for n, x in enumerate(collected)),
    ]


@pytest.mark.parametrize(
    ("dreamed", "collected", "expected"),
    [
        ([100, 400, 500], [20, 90, 110, 100], "exploiting the model"),
        ([-900, -150, -130], [-1200, -1000, -1100, -1150], "exploiting the model"),
        ([0, 389, -1112], [-232, -180, -250, -211], "exploiting the model"),
        ([100, 300, 500], [20, 90, 320, 480], "agree"),
        ([500, 300, 400, 500], [20, 30, 320, 390, 500], "agree"),
        ([20, 30, 40], [20, 400, 500, 500], "underrates"),
        ([5], [20], "no recent"),
        ([], [20, 30], "No model"),
    ],
)
def test_dreams_beside_real_returns(dreamed, collected, expected):
    finding = use_of_model(Evidence(history(dreamed, collected), {}))
    assert expected in finding.text
    assert finding.troubling == ("exploiting" in expected)


def test_an_epoch_too_short_for_a_good_episode_is_no_evidence_of_exploiting():
    rows = [
        *history([440, 480, 490], [20, 120, 120], cut=130),
        {"mode": "eval", "epoch": 2, "return": 500},
    ]
    assert "agree" in use_of_model(Evidence(rows, {})).text


def test_clipped_dreams_are_never_set_beside_unclipped_returns():
    assert "no recent" in use_of_model(Evidence(history([1, 2], [90, 99]), {}, clipped=True)).text


@pytest.mark.parametrize(("trust", "expected"), [(0.1, "of little use"), (0.6, "was of use")])
def test_a_measured_trust_decides(trust, expected):
    assert (
        expected
        in use_of_model(Evidence([{"mode": "policy", "epoch": 0, "trust": trust}], {})).text
    )


def test_the_comparison_is_welchs():
    generator, agreed = np.random.default_rng(0), []
    for _ in range(300):
        first, second = (generator.normal(x, 1 + x, generator.integers(2, 12)) for x in (2, 0))
        p = stats.ttest_ind(first, second, equal_var=False).pvalue
        agreed += [bool(_compared(first, second)) == (p < 0.05)] if not 0.03 < p < 0.07 else []
    assert len(agreed) > 200
    assert np.mean(agreed) > 0.99


@pytest.mark.parametrize(
    ("evaluated", "random", "kind"),
    [
        ([-211, -150, -300, -190], [-232, -120, -380, -200], "failed"),
        ([9, 10, 9], [20, 35, 14, 22], "failed"),
        ([0] * 10, [0] * 9, "failed"),
        ([45, 46, 44, 45], [33, 35, 34], "weak"),
        ([500] * 10, [20, 35, 14], "better"),
        ([500] * 10, [20], "unknown"),
        ([], [20, 30], "unknown"),
    ],
)
def test_the_policy_beside_random_actions(evaluated, random, kind):
    finding = against_random(Evidence([], {}, evaluated, random))
    assert (finding.kind, finding.troubling) == (kind, kind != "better")


@pytest.mark.parametrize(
    ("means", "evaluated", "kind"),
    [
        ([10, 50, 100, 200], 210, "improving"),
        ([10, 200, 200, 200], 200, "level"),
        ([10, 200, 200, 60], 60, "worse"),
        ([10, 100, 200, 300], 90, "worse"),
    ],
)
def test_the_trend(means, evaluated, kind):
    *collected, evaluated = ([x - 5, x, x + 5] for x in [*means, evaluated])
    evidence = Evidence([], {"training": 4000}, evaluated, [1, 2, 3], collected)
    assert trend(evidence).kind == kind
    assert "--steps 8000" in verdict(evidence)[-1].text
