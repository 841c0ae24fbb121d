"""`Comparison`: the result of `compare`."""

import dataclasses
from typing import Any

import pandas as pd

from fracax.study._report.summary import summarize_verdicts
from fracax.study._report.tables import format_latex_table, format_text_report, sort_by_test_score


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Printing it shows the ranking and the verdict, with gains over the best baseline or, if there
    is no baseline, over `nu=1`.

    Attributes:
        table: One row per optimizer and order, and one per baseline. It has the selected
            `learning_rate` and additional hyperparameters; over the evaluation seeds, the mean
            `test` score, its standard deviation `spread` and the number of `failed` runs; the
            `gain` over `nu=1`, with the adjusted confidence interval from `low` to `high` and the
            unadjusted paired one from `plain_low` to `plain_high`; and the `verdict`: `better`,
            `worse` or `no clear difference`. A positive gain is an improvement, also for a loss.
            On a log scale, `test` is the geometric mean, and `spread` and gains are in decades.
        runs: Every run, in the format of `sweep`. `stage` is `tune`, `confirm` for the evaluation
            seeds, or `recheck` for the retuning of a dominated candidate on the test scores.
    """

    table: pd.DataFrame
    runs: pd.DataFrame
    # The table against each baseline, by label. Pickles store this field's name.
    _against: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict, repr=False)
    # Each row's label, with the arguments of its function. Unlike `table`, these keep their types.
    _arguments: tuple[tuple[str, dict[str, Any]], ...] = dataclasses.field(default=(), repr=False)

    def get_hyperparameters(self, optimizer: str, nu: float | None = None) -> dict[str, Any]:
        """Returns the selected hyperparameters of one row of `table`, as keyword arguments.

        The dict has `learning_rate`, `nu` unless the row is a baseline, the `Contender`'s
        additional hyperparameters, and `caputo_eps` if `compare` was given `eps`. The task's
        hyperparameters are arguments of its `init`, so they are only in `table`. If the function's
        first parameter is not named `learning_rate`, pop that entry and pass it by position.

        Args:
            optimizer: The row's label.
            nu: The row's order. Omit it for a baseline.
        """
        for label, arguments in self._arguments:
            if label == optimizer and arguments.get("nu") == nu:
                return dict(arguments)
        rows = [(label, arguments.get("nu")) for label, arguments in self._arguments]
        raise ValueError(
            f"optimizer={optimizer!r} with nu={nu} is not in this comparison. "
            f"Pass one of the pairs (optimizer, nu) that compare has tuned: {rows}."
        )

    def against(self, baseline: str | None) -> pd.DataFrame:
        """Returns `table` with every gain and verdict computed against `baseline`."""
        tables = self.tables()
        if baseline not in tables:
            raise ValueError(
                f"baseline={baseline!r} is not one of this study's baselines, "
                f"{list(self._against)}. Pass a label from the baselines argument of compare."
            )
        return tables[baseline]

    @property
    def verdict(self) -> str:
        """One sentence per optimizer on its orders, and one on the best against the baselines."""
        return "\n".join(summarize_verdicts(self.table, self._against, self.runs))

    def tables(self) -> dict[str | None, pd.DataFrame]:
        """Returns `table` under the key None, and the table against each baseline by label."""
        return dict([(None, self.table), *self._against.items()])

    def to_latex(self, against: str | None = None) -> str:
        """Returns the ranking as a LaTeX `tabular`, which requires booktabs and T1 font encoding.

        Gains are over the baseline `against`. By default they are over `nu=1` or, if the study
        has only baselines, over the best of those.
        """
        if against is None and self.table.nu.isna().all():
            against = self._find_best_baseline()
        return format_latex_table(self.against(against), against, self.runs)

    def __str__(self) -> str:
        baseline = self._find_best_baseline()
        return format_text_report(self.against(baseline), baseline, self.runs, self.verdict)

    def _find_best_baseline(self) -> str | None:
        labels = sort_by_test_score(self.table, self.runs).optimizer
        return next((label for label in labels if label in self._against), None)
