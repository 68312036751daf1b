"""The public interface for analysing a sweep: `Sweep`, and the functions that take one."""

from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Literal

import pandas as pd

from packtune.analysis.checks.judging import judge
from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.results.alternatives import Alternatives
from packtune.analysis.results.comparisons import compare_values, samples_to_compare
from packtune.analysis.results.importance import importance_table
from packtune.analysis.results.loading import Results, load_results
from packtune.analysis.results.parameters import parameter_frame
from packtune.analysis.statistics import probability_of_improvement
from packtune.analysis.uncertainty import Difference
from packtune.errors import BadInput, short_repr, suggestion
from packtune.store.files.storage import Location

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sweep:
    """A loaded sweep. In a notebook it shows its answer, verdicts, ranking and learning curves.

    The data frame `runs` has a row for each run, and `history` one for each iteration. `spec` is
    the resolved spec of the latest launch. `internal` is for packtune's own code, and may change.
    """

    def __init__(self, results: Results) -> None:
        self.location, self.spec = results.location, results.manifest.spec
        self.runs, self.history, self.internal = results.runs, results.history, results

    @property
    def configs(self) -> pd.DataFrame:
        """A row for each config, best first."""
        return self.internal.configs

    @property
    def best(self) -> pd.Series | None:
        """The winner's row of `configs`, or None where there is no winner."""
        return None if self.internal.why_no_winner else self.configs.iloc[0]

    @property
    def matches(self) -> pd.DataFrame:
        """A row for each match of a self-play sweep's tournament. Any other sweep has none.

        A match is some games between two runs, or of one against random play. Its `wins`, `draws`
        and `losses` are those of `run_id`, against `opponent_run_id`.
        """
        return self.internal.matches

    @property
    def parameters(self) -> pd.DataFrame:
        """A row for each searched parameter: whether it matters, its best and its good values.

        Where results still improve towards an `edge` of its range, `widened` has the line of a spec
        that searches further. docs/reference/results.md has the columns.
        """
        return parameter_frame(self.internal)

    def cheapest_as_good(self, within: float | None = None) -> pd.Series | None:
        """The row of the cheapest config that is shown to be as good as the winner.

        Under a second objective other than cost, it is the best on that one. It is the winner's own
        row if no other qualifies, and None where there is no winner. `within` is how much of the
        first objective it may give up; by default as much as the report allows. The row gains
        `gives_up`, with that figure's 95% interval as `gives_up_low` and `gives_up_high`.
        """
        if within is not None and not (isinstance(within, Real) and within >= 0):
            raise BadInput(f"within: expected a number, 0 or more; found {short_repr(within)}")
        if self.best is None:
            return None
        chosen = Alternatives(self.internal, within).chosen()
        row, gap = (chosen.row, chosen.gap) if chosen else (0, (0.0, 0.0, 0.0))
        added = dict(zip(("gives_up", "gives_up_low", "gives_up_high"), gap, strict=True))
        return self.configs.assign(**added).iloc[row]

    @property
    def gain(self) -> Difference | None:
        """How much better the winner is than the preset or first guess, on held-out seeds.

        It has a `value`, and its 95% interval from `low` to `high`. None unless the method is
        `auto` and the spec has `checks.confirm_seeds`.
        """
        return None if self.internal.why_no_winner else self.internal.ranking.gain

    @property
    def complete(self) -> bool:
        """Whether all that the spec asks for has been done, and the folder still holds it."""
        return self.internal.complete

    def plot(
        self,
        configs: str | int | Iterable[str | int] = (),
        column: str | None = None,
        by: Literal["steps", "seconds"] = "steps",
    ) -> "Figure":
        """Draw learning curves as a matplotlib figure, with a panel for each env.

        `configs` are ids, or ranks from 1; by default the best six. `column` is one of `history`.
        The figure needs no display, and pyplot does not hold it: show it as a cell's last
        expression, or call its `savefig`.
        """
        from packtune.analysis.report.curves import draw_curves

        if isinstance(configs, str) or not isinstance(configs, Iterable):
            configs = [configs]
        return draw_curves(self.internal, list(map(str, configs)), column, by)

    def _repr_html_(self) -> str:
        from packtune.analysis.report.page.rendering import notebook_html

        return notebook_html(self.internal)

    def __repr__(self) -> str:
        return f"<Sweep {self.location}: {len(self.configs)} configs, {len(self.runs)} runs>"


def load(location: Location) -> Sweep:
    """Open a sweep folder, finished or not, from a path or an object-store URI.

    Raises `BadInput` where its manifest or one of its records is damaged.
    """
    return Sweep(load_results(location))


def load_many(
    locations: Iterable[Location], frame: Literal["runs", "history", "configs"] = "runs"
) -> pd.DataFrame:
    """Load several sweeps and concatenate one frame of each.

    The added columns `sweep` and `location` hold each sweep's name and folder.
    """
    frames = [
        getattr(sweep, frame).assign(sweep=sweep.spec["name"], location=sweep.location)
        for sweep in map(load, locations)
    ]
    return pd.concat(frames, ignore_index=True)


def check(sweep: Sweep) -> list[Verdict]:
    """Run a sweep's checks.

    Returns a verdict on whether its runs completed, then one for each check that the spec sets. One
    on `files` follows if any is damaged, and one on `code` if the runs differ in the user's code.
    While the sweep is running, a check that may yet pass has the outcome 'running'.
    """
    return judge(sweep.internal)


def probability_better(sweep: Sweep, first: str, second: str) -> float:
    """The chance that a seed of config `first` beats a seed of `second` on the sweep's objective.

    With several envs it is the mean over them: the probability of improvement. Held-out seeds
    count alone where both configs have them, and an extension only where both had the same.
    """
    for config_id in (first, second):
        if config_id not in (known := list(sweep.configs["config_id"])):
            raise BadInput(f"no config '{config_id}'; {suggestion(config_id, known)}")
    return probability_of_improvement(*samples_to_compare(sweep.internal, [first, second]))


def compare(sweep: Sweep, parameter: str = "precision") -> pd.DataFrame:
    """Compare the values of one searched parameter on matched runs, with a row for each value.

    Runs match when they differ in that parameter alone, and count only where every value has one.
    `score_change` is against the first value, with its 95% interval.
    """
    if parameter not in (searched := sweep.internal.spec.searched):
        raise BadInput(f"'{parameter}' is not searched; {suggestion(parameter, searched)}")
    return compare_values(sweep.internal, parameter)


def importances(sweep: Sweep) -> pd.Series:
    """For each searched parameter, the share of the variance in runs' ranks that it alone explains.

    It is NaN where the runs are too few to tell. The remainder up to 1 is seed noise and
    interactions. For a grid or a random search, a sampled range is cut into equally full bins. The
    runs of other searches crowd near the best, so there it is a model's estimate for even sampling.
    """
    return importance_table(sweep.internal)["importance"]
