import csv

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from fracax import study


def test_save_report_escapes_labels_in_every_file(comparison, tmp_path):
    study.save_report(comparison, tmp_path)
    for name in "runs", "comparison", "against":
        with (tmp_path / f"{name}.csv").open(encoding="utf-8") as file:
            assert {row["optimizer"] for row in csv.DictReader(file)} == {"$x_%", "'=1+1"}
    saved = pd.read_csv(tmp_path / "against.csv")
    np.testing.assert_allclose(saved.gain, comparison.against("=1+1").gain)
    lines = (tmp_path / "comparison.tex").read_text("utf-8").splitlines()
    assert lines[2].startswith(r"optimizer & config & test \$loss\_\$ & gain over nu=1 & 95\% ")
    assert lines[7].startswith(r"{\$x\_\% (nu=1.5)} & {lr=")
    assert f"& $-${-comparison.table.gain[2]:#.2g} & [$-$" in lines[7]
    assert "gain over =1+1" in (tmp_path / "against.tex").read_text("utf-8")
    with pytest.raises(ValueError, match="is a URL"):
        study.save_report(comparison, "s3://bucket/x")
    for name in "gain", "scores", "heatmap", "curves":
        assert plt.imread(tmp_path / f"{name}.png").std() > 0.05
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_save_report_removes_stale_files(comparison, tmp_path):
    (tmp_path / "against.csv").write_text("stale")
    study.save_report(study.Comparison(comparison.table, comparison.runs), tmp_path)
    assert not (tmp_path / "against.csv").exists()
