"""Says when a sweep that has no preset would be several times quicker with `fast`."""

from packtune.hyperparameters.presets import PRESETS
from packtune.resources.costs import estimated_cost
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import draw, grid_points
from packtune.sweeps.preparation.prepared import PreparedSweep

_SEVERAL = 3


def preset_hint(prepared: PreparedSweep) -> str | None:
    """Advise `preset: fast` if the first config would train several times quicker on a CPU."""
    spec = prepared.spec
    if spec.preset or spec.start_from or not set(spec.algorithms) <= PRESETS["fast"].keys():
        return None
    point = draw(spec, 0) | next(grid_points(spec))
    now, fast = (
        space.config(point) for space in (prepared.space, prepared.space.with_preset("fast"))
    )
    if not now or not fast or now.refusals or fast.refusals:
        return None
    stack = min(len(prepared.configs) * len(spec.seeds), 8)
    if _seconds_a_step(now, stack) < _SEVERAL * _seconds_a_step(fast, stack):
        return None
    return "RLlib's defaults are slow here: 'preset: fast' would train several times as quickly"


def _seconds_a_step(config: Config, stack: int) -> float:
    stack = stack if config.stacks else 1
    cost = estimated_cost(config.runs([0])[0], on_gpu=False)
    step_time = config.env.facts.step_time.seconds / max(config.params.num_env_processes, 1)
    own = cost.iteration_seconds(stack) / stack / config.params.batch_rows
    return own + (0 if config.env.facts.is_vector else step_time)
