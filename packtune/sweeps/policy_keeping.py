"""Holds a sweep's policies to `recovery.checkpoint_disk`, by deleting the worst configs'."""

from collections.abc import Iterator, Sequence

from packtune.hyperparameters.footprint import mlp_size
from packtune.hyperparameters.values import MIB, format_size, parse_size
from packtune.search_spaces.configs import Config, run_key
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.layout import policy_name
from packtune.store.folder import Folder
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.worker.saving import WriteTimer

_LEADERS, _LOOK_SECONDS = 3, 10.0


def _leaders(spec: Spec) -> int:
    return max(_LEADERS, spec.checks.finalists if spec.checks.confirm_seeds else 0)


def policy_warnings(prepared: PreparedSweep, configs: Sequence[Config]) -> Iterator[Remark]:
    """Warn before a sweep starts if the disk budget cannot hold its best configs' policies."""
    spec = prepared.spec
    size = max(map(_policy_size, configs))
    count = min(_leaders(spec), len(prepared.configs)) * len(spec.envs)
    if spec.self_play:
        if size > prepared.allowance:
            message = "may be exceeded: the tournament needs every run's policy, so none is deleted"
            yield ("recovery", "checkpoint_disk"), message
    elif size * count > parse_size(spec.recovery.checkpoint_disk):
        needed = f"one for each leading config takes about {format_size(max(size * count, MIB))}"
        message = f"is too low to keep the policies that matter: {needed}"
        yield ("recovery", "checkpoint_disk"), message


def _policy_size(config: Config) -> int:
    """Estimate a policy file's bytes. An MLP's lacks the value net, which `mlp_size` counts."""
    return sum(
        2 * mlp_size(params.fcnet_hiddens, env).weights
        if params.model == "mlp"
        else 4 * params.net_size(env).weights
        for params, env in config.params.policies(config.env.facts)
    )


class PolicyKeeper:
    """Deletes the policies of the worst configs when `recovery.checkpoint_disk` is full.

    A policy that fits its run's part of that space (`PreparedSweep.allowance`) is always kept. So
    are those of a config that has not finished, since it may yet lead. Under self-play all are
    kept, since a run that a later launch adds must be able to meet any of them.
    """

    def __init__(self, prepared: PreparedSweep, folder: Folder) -> None:
        self._prepared, self._folder = prepared, folder
        self._is_crowded = False
        self._timer = WriteTimer(_LOOK_SECONDS)

    def tidy_now_and_then(self) -> None:
        """Call `tidy` if it is due. Ranking a large sweep is slow, so it is then due less often."""
        if self._timer.due():
            self._timer.begin()
            self.tidy()
            self._timer.done()

    def tidy(self) -> None:
        if self._prepared.spec.self_play:
            return
        storage, allowance = self._folder.storage, self._prepared.allowance
        sizes = {f"policies/{name}": size for name, size in storage.sizes("policies").items()}
        large = {name: size for name, size in sizes.items() if size > allowance}
        self._is_crowded = bool(large)
        if not large:
            return
        # A run's replay buffer counts towards its checkpoint's allowance.
        others = [
            allowance if name.endswith(".replay") else size
            for folder in ("checkpoints", "videos")
            for name, size in storage.sizes(folder).items()
        ]
        room = parse_size(self._prepared.spec.recovery.checkpoint_disk) - sum(others)
        room -= sum(sizes.values()) - sum(large.values())
        if sum(large.values()) <= room:
            return
        wanted = [name for name in self._most_wanted_first() if name in large]
        for place, name in enumerate(wanted):
            room -= large[name]
            if room < 0 and place:
                storage.delete(name)

    def what_the_winner_lacks(self) -> str | None:
        """A warning if `tidy` has deleted the policy of a config that has since become the best."""
        wanted = self._most_wanted_first() if self._is_crowded else []
        if not wanted or self._folder.storage.exists(wanted[0]):
            return None
        return (
            "the best run has no policy, since it ranked lower when recovery.checkpoint_disk was "
            "full. To train that config again, export it and run the exported spec"
        )

    def _most_wanted_first(self) -> list[str]:
        """The policies of the configs that have ended: each leader's best, then all by rank."""
        from packtune.analysis.results.loading import load_results

        sweep = load_results(self._folder.location)
        runs = sweep.runs_best_first()
        counts = runs["config_id"][runs["status"] != "running"].value_counts()
        has_ended = sweep.configs["config_id"].map(counts) >= self._prepared.spec.runs_of_a_config
        ended = sweep.configs["config_id"][has_ended & (sweep.configs["status"] != "running")]
        runs = runs.assign(
            place=runs["config_id"].map({each: place for place, each in enumerate(ended)}),
            is_best=runs.groupby(["config_id", "env"]).cumcount() == 0,
        ).dropna(subset="place")
        runs["is_other"] = ~(runs["is_best"] & (runs["place"] < _leaders(self._prepared.spec)))
        ordered = runs.sort_values(["is_other", "place"], kind="stable")
        return [policy_name(run_key(run_id, 0)) for run_id in ordered["run_id"]]
