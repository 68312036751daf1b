"""The spec that `packtune init` prints."""

import sys
from collections.abc import Sequence

from ruamel.yaml import YAML

from packtune.analysis.display import plural
from packtune.cli.drafting import (
    COUNT,
    DISK_FOR_FRAMES,
    FRAMES_IN_A_BUFFER,
    GAME_COMMENT,
    USUAL_ALGORITHM,
    Row,
    algorithm_for,
    commented,
    metrics_of,
    needs_of,
    scalar,
    spaces_in_words,
    with_fast_preset,
    wrapper_entry,
    wrapper_rows,
)
from packtune.cli.goal_envs import HER_COMMENT, SHORT_HORIZONS, SUCCESS_COMMENT
from packtune.cli.simulator_specs import simulator_rows, simulator_steps
from packtune.cluster.slurm.granted import granted_machine
from packtune.errors import BadInput, flow_yaml
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.hyperparameters.registry import built_in_name
from packtune.hyperparameters.values import LARGE_CNNS
from packtune.resources.advice import SLOW_STEP
from packtune.search_spaces.configs import Config
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.preparation.wall_clock import estimate_wall_clock

_CRITIC_RATES = "critic_lr: {grid: [1e-3, 3e-3]}"
# For each algorithm: what to search, and the steps for vectors and for images.
_STARTS = {
    "PPO": (["lr: {grid: [5e-4, 1.5e-3, 4e-3]}"], 100_000, 2_000_000),
    "DQN": (["lr: {grid: [5e-4, 1e-3, 2e-3]}"], 100_000, 2_000_000),
    "SAC": ([_CRITIC_RATES, "gamma: {grid: [0.98, 0.99]}"], 20_000, 20_000),
    "TD3": ([_CRITIC_RATES, "exploration_noise: {grid: [0.1, 0.3]}"], 20_000, 20_000),
}
_FOR_IMAGES = {
    "PPO": ["lr: {grid: [1e-4, 2.5e-4]}"],
    "DQN": ["lr: {grid: [5e-5, 1e-4]}", f"replay_capacity: {FRAMES_IN_A_BUFFER:_}"],
}
_FOR_TEAMS = ["lr: {grid: [1e-3, 3e-3]}", "gamma: {grid: [0.9, 0.99]}"]
# From this many seconds a step, the usual budget would take hours. It is then cut to a fifth.
_VERY_SLOW_STEP, _CUT, _FEWEST_STEPS = 0.005, 5, 20_000
_LONG_SWEEP = 1800
# PPO's steps on a JAX env, where they cost little: for vectors, and for a game such as MinAtar's.
_JAX_STEPS, _JAX_GAME_STEPS = 200_000, 500_000


def first_spec(env: str, algorithm: str | None, wrappers: Sequence[str] = ()) -> str:
    """Try an env, and write a commented spec that suits it, as YAML.

    Each of `wrappers` is a reference, or a mapping as a spec would have it. Raises BadInput where
    the env is faulty, or the algorithm cannot train it.
    """
    named, given = (
        with_fast_preset(algorithm or USUAL_ALGORITHM),
        list(map(wrapper_entry, wrappers)),
    )
    head = {"env": env, "algorithm": named, "preset": "fast", "stop": {"steps": 1}}
    if not algorithm:
        head["algorithm"] = named = algorithm_for(SpecReader(head | {"wrappers": given}, ()).spec)
    spec = SpecReader(head | {"wrappers": given}, ()).spec
    needs = needs_of(spec)
    wrapping = [(each, "") for each in given] + needs.wrappers
    entries = [entry for entry, _ in wrapping]
    config = prepare(head | {"wrappers": entries, "params": needs.params} | needs.keys).configs[0]
    tried, count, base = config.env, needs.params.get(COUNT), spec.base_of(spec.algorithm)

    rows = [(f"env: {scalar(env)}", spaces_in_words(tried.facts)), *wrapper_rows(wrapping)]
    if metrics := list(map(flow_yaml, metrics_of(tried, spec))):
        rows.append((f"metrics: [{', '.join(metrics)}]", "from info; reported beside the score"))
    if game := needs.keys.get("self_play"):
        rows.append((f"self_play: {flow_yaml(game)}", GAME_COMMENT))
    rows += [
        (f"algorithm: {scalar(named)}", ""),
        ("preset: fast", "sets all that is not under params"),
        ("params:", "a grid tries each value; a plain value is fixed"),
        *((f"  {text}", comment) for text, comment in _params(config, count)),
        ("seeds: 3", "runs of each config; they train together"),
        _stop(base, tried.facts),
    ]
    if needs.search:
        rows.append((f"search: {flow_yaml(needs.search)}", SUCCESS_COMMENT))
    if tried.facts.has_frames and base == "DQN":
        disk = f"recovery: {{checkpoint_disk: {DISK_FOR_FRAMES}}}"
        rows.append((disk, "each run saves its replay buffer"))
    written = commented(rows)
    return f"{written}# {_how_long(written)}\n"


def _how_long(written: str) -> str:
    """The spec's last line. For a long sweep it also warns, since the spec may go to a file."""
    machine = granted_machine()
    try:
        prepared = prepare(YAML(typ="safe", pure=True).load(written))
        seconds, sentence = estimate_wall_clock(prepared, *prepared.plan([machine]))
    except BadInput:
        return "This machine cannot train it; packtune plan says why."
    text = f"On this machine's {plural(int(machine.cpus), 'core')} {sentence}."
    if (seconds or 0) > _LONG_SWEEP:
        text += " To shorten it, lower seeds or stop.steps."
        print(f"warning: this is a long sweep. {text}", file=sys.stderr)
    return text


def _is_very_slow(facts: EnvFacts) -> bool:
    return facts.step_time.seconds > _VERY_SLOW_STEP and not facts.is_vector


def _steps_in_the_trial(facts: EnvFacts) -> bool:
    """Whether it has no use for env processes."""
    is_vmas = facts.agents and facts.is_vector
    return bool(facts.threaded or facts.is_torch or facts.simulation or is_vmas)


def _params(config: Config, count: int | None) -> list[Row]:
    model, facts = config.params.model, config.env.facts
    algorithm = built_in_name(type(config.params))
    searched = _STARTS[algorithm][0]
    if facts.has_frames:
        searched = _FOR_IMAGES.get(algorithm, searched)
    elif facts.agents and isinstance(config.params, AgentParams) and not config.params.self_play:
        searched = _FOR_TEAMS
    rows = simulator_rows(algorithm, facts) or [(line, "") for line in searched]
    if getattr(config.params, "her", False):
        rows = [(SHORT_HORIZONS if line.startswith("gamma") else line, "") for line in searched]
        rows.append(("her: true", HER_COMMENT))
    if model == "mlp" and any(image.uint8 for image in facts.images):
        rows.append(("model: mlp", "" if facts.has_frames else "no built-in CNN is for this size"))
    if count:
        rows.append((f"num_envs_per_env_runner: {count}", "the env refuses the preset's number"))
    if facts.agents and isinstance(config.params, AgentParams):
        rows += _agent_params(config.params)
    if masked := [own for own in (facts, *(each.facts for each in facts.agents)) if own.has_mask]:
        rows.append(("action_mask: true", f"the env has a mask, in its {masked[0].mask_source}"))
    if _is_very_slow(facts) and algorithm == "PPO" and not facts.has_frames:
        rows.append(("train_batch_size: 512", "more updates from few steps"))
    if facts.step_time.seconds > SLOW_STEP and not _steps_in_the_trial(facts):
        off = "" if _is_very_slow(facts) else "# "
        advice = "the env is slow: give it the cores that you have"
        rows.append((f"{off}num_env_processes: 8", advice))
    return rows


def _agent_params(params: AgentParams) -> list[Row]:
    rows = [(f"agents: {flow_yaml(params.agents)}", "who shares a policy: shared, each or groups")]
    if not params.self_play and params.model not in LARGE_CNNS:
        rows.append(("central_value: false", "true lets the value net see the whole env (MAPPO)"))
    return rows


def _stop(algorithm: str, facts: EnvFacts) -> Row:
    _, for_vectors, for_images = _STARTS[algorithm]
    steps, comment = for_images if facts.has_frames else for_vectors, "for each run"
    if facts.is_jax and algorithm == "PPO" and not facts.has_frames:
        steps = _JAX_GAME_STEPS if facts.has_grids else _JAX_STEPS
    steps = simulator_steps(algorithm, facts) or steps
    if _is_very_slow(facts):
        steps = max(steps // _CUT, _FEWEST_STEPS)
        minutes = steps * facts.step_time.seconds / 60
        comment += f"; the env alone takes about {minutes:.0f} CPU minutes for them"
    return f"stop: {{steps: {steps:_}}}", comment
