"""The warnings about a valid spec that its author may not have meant, and the preset hint."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from packtune.analysis.objectives.registry import incomparable_returns
from packtune.hyperparameters.presets import PRESETS
from packtune.hyperparameters.values import format_size
from packtune.resources import advice
from packtune.resources.costs import estimated_cost
from packtune.resources.planner import Plan, Planner
from packtune.search_spaces.agents import summed_returns
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import draw, grid_points
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.policy_keeping import policy_warnings
from packtune.sweeps.preparation.idle_settings import by_algorithm
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.secret_checks import secret_warnings
from packtune.sweeps.searches.registry import SEARCH_METHODS

_SEVERAL, _MOST_TRIALS = 3, 1000


def spec_warnings(prepared: PreparedSweep) -> Iterator[Remark]:
    """Yield the warnings that `plan` and `run` print, other than those about idle settings."""
    spec, configs = prepared.spec, [c for each in prepared.configs for c in each.on_each_env]
    yield from secret_warnings(spec)
    if incomparable := incomparable_returns(spec):
        yield ("search", "objective"), incomparable
    if spec.algorithms[1:] and spec.stop.iterations:
        yield ("stop", "iterations"), "the algorithms' iterations differ in size; use stop.steps"
    for part, own, engines in by_algorithm(spec, configs):
        for engine in engines:
            yield from engine.spec_warnings(part, own)
    yield from _env_warnings(spec, configs)
    if spec.trainer_kind.has_policy:
        yield from _saving_warnings(prepared, configs)


def _env_warnings(spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
    if trouble := next(filter(None, (config.env.facts.trouble for config in configs)), None):
        yield ("env",), f"when it was tried on this machine, {trouble}"
    simulations = filter(None, (config.env.facts.simulation for config in configs))
    if any(each.lacks_finals for each in simulations):
        yield (
            ("env",),
            "it resets at a time limit without giving the last observation in info['final_obs'], "
            "or a wrapper changes only the others, so the one before it stands in; see "
            "docs/guides/simulators.md",
        )
    opposed = (summed_returns(spec, config.params, config.env.facts) for config in configs)
    if not spec.search.objective and (advice_on_games := next(filter(None, opposed), None)):
        yield ("env",), advice_on_games
    flattened = (config.env.facts for config in configs if config.params.model == "mlp")
    parts = (part for env in flattened for part in env.images or [env])
    images = next((each for each in parts if each.uint8 and len(each.shape) > 2), None)
    if images and "model" not in spec.params:
        message = f"its images of shape {images.shape} are flattened into an MLP"
        yield ("env",), f"{message}; see docs/guides/algorithms.md"


def _saving_warnings(prepared: PreparedSweep, configs: Sequence[Config]) -> Iterator[Remark]:
    """Warn where a paused run will not resume exactly, or its policy or checkpoint may not fit."""
    spec = prepared.spec
    yield from SEARCH_METHODS[spec.search.method].warnings(spec, configs)
    yield from policy_warnings(prepared, configs)
    buffer = max(each.params.saved_buffer(each.env.facts, spec.stop.steps) for each in configs)
    if buffer.size > prepared.allowance:
        yield (
            ("recovery", "checkpoint_disk"),
            f"leaves {format_size(prepared.allowance)} for a checkpoint, and {buffer.name} takes "
            f"up to {format_size(buffer.size)}: an interrupted run may lose its progress",
        )


def packing_warnings(prepared: PreparedSweep, planner: Planner, plan: Plan) -> list[str]:
    """The warnings that depend on the nodes, such as of a search too narrow to fill them."""
    found, spec, at_once = advice.warnings(planner, plan), prepared.spec, prepared.runs_at_once
    if spec.search.pools_results and at_once and not spec.has_folder:
        room = planner.occupancy().fill(plan.trials[0].bundles, _MOST_TRIALS)
        if min(room, spec.search.samples or room) > at_once:
            found.append(
                f"the search trains {at_once} runs at a time at first, and there is room for "
                f"{room} trials; for more speed and less learning from each, raise search.batch"
            )
    return found


def preset_hint(prepared: PreparedSweep) -> str | None:
    """Advise `preset: fast` if the first config would train several times quicker on a CPU."""
    spec = prepared.spec
    bases = set(map(spec.base_of, spec.algorithms))
    if spec.preset or spec.start_from or not bases <= PRESETS["fast"].keys():
        return None
    point = draw(spec, 0) | next(grid_points(spec))
    now = prepared.space.config(point)
    fast = replace(prepared.space, spec=replace(spec, preset="fast")).config(point)
    if not now or not fast or now.refusals or fast.refusals:
        return None
    stack = min(len(prepared.configs) * len(spec.common_seeds), 8)
    if _seconds_a_step(now, stack) < _SEVERAL * _seconds_a_step(fast, stack):
        return None
    return "RLlib's defaults are slow here: 'preset: fast' would train several times as quickly"


def _seconds_a_step(config: Config, stack: int) -> float:
    stack = stack if config.stacks else 1
    cost = estimated_cost(config.runs([0])[0], on_gpu=False)
    step_time = config.env.facts.step_time.seconds / max(config.params.num_env_processes, 1)
    own = cost.iteration_seconds(stack) / stack / config.params.batch_rows
    return own + (0 if config.env.facts.is_vector else step_time)
