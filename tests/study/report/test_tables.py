import optax
import pytest

from fracax import study
from tests.study.tasks import make_quadratic_task


def test_text_report_shows_gains_over_best_baseline(comparison):
    caption, _, heading, *rows = str(comparison).splitlines()[:7]
    assert caption == "Test $loss_$, as the mean of 4 evaluation seeds, and the gain over =1+1."
    assert heading.split() == ["optimizer", "config", "test", "gain", "95%", "interval", "verdict"]
    assert [row.split()[-1] for row in rows] == ["better", "unclear", "reference", "worse"]
    worst = comparison.against("=1+1").iloc[2]
    numbers = [float(x.strip("[],").removeprefix("lr=")) for x in rows[3].split()[2:-1]]
    expected = worst[["learning_rate", "test", "gain", "low", "high"]].tolist()
    assert numbers == pytest.approx(expected, rel=0.05)


def test_text_report_wraps_long_labels_and_configs_to_100_columns():
    values = {"interval": 7777, "a_long_name": 0.123456, "color": "[red]:smile:"}
    baselines = {
        "[b]" + "x" * 40: study.Contender(
            lambda learning_rate, **_: optax.sgd(learning_rate), values
        )
    }
    result = study.compare(
        make_quadratic_task(),
        "fsgd",
        [0],
        [0.1],
        baselines=baselines,
        search=False,
        seeds=2,
        progress=False,
    )
    assert max(map(len, str(result).splitlines())) <= 100
    for text in "interval=7777", "a_long_name=0.123456", "[red]:smile:", "[b]xxx":
        assert text in str(result)
    assert "interval=7777" in result.to_latex()


def test_text_report_does_not_split_longest_built_in_name(comparison):
    name = "adam-then-factor-l1-scheduled"
    table, runs = (
        x.replace({"optimizer": {"$x_%": name}}).assign(caputo_eps=1e-9, first_scale=1e-3)
        for x in (comparison.table, comparison.runs)
    )
    table = table.assign(low=-0.0054, high=0.0054, gain=-0.0012)
    ranking = str(study.Comparison(table, runs)).split("\n\n")[1]
    assert ranking.count(name) == ranking.count("caputo_eps=1e-09") - 1 == 3
