"""Grows an autoscaling cluster for a sweep, so that the sweep is planned on nodes that exist."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from packtune.cluster.autoscaler import ask_for_nodes
from packtune.cluster.connection import Cluster
from packtune.hyperparameters.values import GIB
from packtune.ray_compat import autoscaler_report
from packtune.resources.bundles import Bundles
from packtune.resources.machines.nodes import MAX_CARDS, MAX_CPUS, Node, with_accelerator
from packtune.resources.occupancy import Occupancy
from packtune.resources.planner import Planner
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import Packing
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.prepared import PreparedSweep

# The most runs for which room is asked. A larger sweep stacks its runs on what that brings.
MOST_RUNS = 256
# No card has been seen yet, so a share by `gpu_memory` is taken of a very large one.
_LARGE_CARD = 192 * GIB


def scale_up(
    cluster: Cluster,
    prepared: PreparedSweep,
    stored: Iterable[RunRecord],
    say: Callable[[str], None],
) -> None:
    """Ask the autoscaler, if there is one, for room to train each unfinished run in its own trial.

    Runs that leave their GPU share open ask for GPUs first, and for CPUs if there are none.
    """
    if cluster.embedded or not autoscaler_report().can_launch:
        return
    packing = prepared.spec.packing
    finished = {record.key for record in stored if record.status == "finished"}
    runs = runs_to_make_room_for(prepared.runs, finished, prepared.runs_at_once)

    def empty() -> Occupancy:
        return Occupancy(with_accelerator(cluster.nodes(), packing.accelerator))

    def ask(trials: list[Bundles]) -> bool:
        """Returns whether each of these trials then fits the cluster, at least alone."""

        def each_fits() -> bool:
            return all(map(empty().fits, set(trials)))

        if all(map(empty().place, trials)):
            return True
        gpus = "GPUs" if any(b.gpus for bundles in trials for b in bundles) else "CPUs"
        say(f"asking the autoscaler for nodes with {gpus}; trials to make room for: {len(trials)}")
        # Ray takes a node group that does not declare its memory to have none.
        for form in (trials, [tuple(replace(b, memory=0) for b in each) for each in trials]):
            demand = [[bundle.for_ray(packing.accelerator) for bundle in each] for each in form]
            ask_for_nodes(
                [list(filter(None, each)) for each in demand if any(each)], each_fits, say
            )
            if each_fits():
                return True
        say("the autoscaler added no node that fits")
        return False

    on_gpus, on_cpus = (wanted_trials(runs, packing, cluster.nodes(), n) for n in (MAX_CARDS, 0))
    if not ask(on_gpus) and on_cpus != on_gpus and not any(node.gpus for node in empty().nodes):
        ask(on_cpus)


def runs_to_make_room_for(runs: Sequence[Run], finished: set[str], most: int | None) -> list[Run]:
    """The runs to ask nodes for: the unfinished ones, and one of each shape for its reruns."""
    unfinished = [run for run in runs if run.key not in finished]
    one_each = {run.shape: run for run in [*runs, *unfinished]}
    others = [run for run in unfinished if run is not one_each[run.shape]]
    return [*one_each.values(), *others][: min(most or MOST_RUNS, MOST_RUNS)]


def wanted_trials(
    runs: Sequence[Run], packing: Packing, nodes: Sequence[Node], gpus: int
) -> list[Bundles]:
    """The trials that would run at once on a vast node with `gpus` cards, under the sweep's caps.

    The cards are like those of `nodes`, if these have any.
    """
    unknown = Node("", 0, gpu_memory=_LARGE_CARD, simulated=any(n.simulated for n in nodes))
    like = next((node for node in nodes if node.gpus), unknown)
    vast = replace(like, cpus=MAX_CPUS, gpus=gpus, memory=None)
    plan = Planner([vast], packing.model_copy(update={"max_stack": 1, "spread": False})).plan(runs)
    return [plan.trials[index].bundles for index in plan.placements]
