"""The parts of gpu_check.py that take each form of env, net and algorithm through a run's life."""

import dataclasses
import sys
import time
import traceback

import numpy as np
from gpu_bench import EXAMPLES, FAULTS, HERE, PROBES, Bench, notes

import packtune
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.store.runs.buffers import REPLAY

TESTS = HERE.parent / "tests"
WRITTEN, MODELS, AGENTS, GOALS = (
    TESTS / f"{name}.py" for name in ("written_envs", "probe_models", "agent_envs", "goals/envs")
)
_CARTPOLE, _PENDULUM = "packtune/CartPole-v1", "packtune/Pendulum-v1"
_PPO = {"num_envs_per_env_runner": 4, "train_batch_size": 64, "minibatch_size": 32, "num_epochs": 2}
_OFF_POLICY = {"num_envs_per_env_runner": 2, "train_batch_size": 16, "steps_per_iteration": 32}
_OFF_POLICY |= {"num_steps_sampled_before_learning_starts": 16, "replay_capacity": 100}
_OFF_POLICY |= {"train_frequency": 2, "gradient_steps": 2}
_PPG = {"num_envs_per_env_runner": 4, "train_batch_size": 64, "updates_per_batch": 2, "skips": 0}
_PPG |= {"n_pi": 2, "retune_epochs": 1, "aux_minibatch_size": 32}
_LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}
_SCALED = {"normalize_observations": True, "normalize_rewards": True}


def _form(env: str, params: dict | None = None, algorithm: str = "PPO", **keys) -> dict:
    sizes = {"PPG": _PPG} | dict.fromkeys(("DQN", "SAC", "TD3"), _OFF_POLICY)
    params = sizes.get(algorithm, _PPO) | (params or {}) | {"num_gpus": 0.25}
    return {"env": env, "algorithm": algorithm, "params": params, "seeds": 3} | keys


FORMS = {
    "spaces": {
        "several parts to an action": _form(f"{WRITTEN}:Combination"),
        "a mask": _form(f"{WRITTEN}:Menu"),
        "a mask, DQN": _form(f"{WRITTEN}:Menu", {}, "DQN"),
        "an image beside numbers": _form(f"{WRITTEN}:Dashboard"),
        "env processes": _form("CartPole-v1", {"num_env_processes": 2}),
    },
    "nets": {
        "an LSTM": _form(f"{WRITTEN}:Cue", _LSTM),
        "layer_norm": _form(_CARTPOLE, {"layer_norm": True} | _SCALED),
        "layer_norm, TD3": _form(_PENDULUM, {"layer_norm": True}, "TD3"),
        "small_cnn": _form(f"{PROBES}:Beacon", {"model": "small_cnn"}),
        "small_cnn, DQN": _form(f"{PROBES}:Beacon", {"model": "small_cnn", "n_step": 3}, "DQN"),
        "bfloat16, SAC": _form(_PENDULUM, {"precision": "bf16-mixed"}, "SAC"),
        "float16, DQN": _form(_CARTPOLE, {"precision": "fp16-mixed"}, "DQN"),
    },
    "users' modules": {
        name: _form(_CARTPOLE, {"model": f"{MODELS}:{name}"})
        for name in ("Normed", "Residual", "Attending", "Recurring")
    }
    | {
        "Convolving": _form(f"{PROBES}:Beacon", {"model": f"{MODELS}:Convolving"}),
        "a critic, SAC": _form(_PENDULUM, {"critic": f"{MODELS}:Judge"}, "SAC"),
    },
    "algorithms": {
        "a loss term": _form(_CARTPOLE, {}, f"{HERE}/researcher.py:SmallLogits"),
        "a whole loss": _form(_PENDULUM, {}, f"{HERE}/researcher.py:OwnSurrogate"),
        "PPG": _form(_CARTPOLE, {}, "PPG"),
        "a schedule": _form(_CARTPOLE, schedules={"lr": {"cosine": {"to": 0}}}),
        "hooks": _form(_CARTPOLE, {"restore_best": True, "adaptive_gamma": True}),
        "evaluations": _form(_PENDULUM, {"evaluation_interval": 2, "free_log_std": True}),
        "hindsight, DQN": _form(f"{GOALS}:Line", {"her": True}, "DQN"),
        "hindsight, SAC": _form(f"{GOALS}:Line", {"her": True}, "SAC", env_config={"box": True}),
    },
    "agents": {
        "unlike agents": _form(f"{AGENTS}:Unlike"),
        "agents that come and go": _form(f"{AGENTS}:Lives", {"agents": "shared"}),
        "a central value": _form(f"{AGENTS}:Timed", {"central_value": True}),
        "self-play": _form(f"{AGENTS}:Duel", self_play={"opponent": "random", "pool": 2}),
    },
}


def _copied(state: dict) -> dict:
    """A saved replay buffer is read from its trainer, which is about to close."""
    if buffer := state.get(REPLAY):
        rows = list(buffer.read(buffer.first))
        state[REPLAY] = dataclasses.replace(buffer, read=lambda _: iter(rows))
    return state


def _life_of(bench: Bench, spec: dict) -> dict:
    """Five iterations without graphs must equal two with them, a resume, and three more."""

    def ended(graphs: bool | str, iterations: int, saved: dict) -> tuple[dict, list, list, dict]:
        params = spec["params"] | {"cuda_graphs": graphs}
        params |= {} if bench.is_real else {"compile": "eager"}
        with bench.stack(spec | {"params": params, "stop": {"steps": 1000}}, saved) as started:
            trainer, keys = started
            for _ in range(iterations):
                assert not trainer.iterate().failures
            assert not trainer.inexact, trainer.inexact
            scores = trainer.evaluate(keys, FinalEvaluation(episodes=2))
            facts = {"compiled": trainer.computed_in()["compiled"], "notes": trainer.notes}
            policies = [each for key in keys for each in trainer.policy(key).values()]
            states = {key: _copied(trainer.save(key)) for key in keys}
            return states, policies, [scores[key].score for key in keys], facts

    began, recorded = time.monotonic(), "auto" if bench.is_real else True
    _, policies, scores, _ = ended(False, 5, {})
    _, resumed, resumed_scores, facts = ended(recorded, 3, ended(recorded, 2, {})[0])
    assert all(np.isfinite(each).all() for each in policies), "its weights are not finite"
    assert all(map(np.array_equal, policies, resumed)), "graphs or the resume changed its weights"
    assert scores == resumed_scores, (scores, resumed_scores)
    assert not (bench.is_real and "slower" in str(facts["notes"])), facts["notes"]
    return facts | {"seconds": round(time.monotonic() - began, 1)}


def each_form_repeats_with_graphs_and_a_resume(bench: Bench, group: str) -> dict:
    """One form's fault does not hide the next one's."""
    if group == "agents":
        bench.require("pettingzoo")
    sys.path.append(str(TESTS.parent))
    facts, faults = {}, []
    for name, spec in FORMS[group].items():
        try:
            facts[name] = _life_of(bench, spec)
        except Exception:
            faults.append(f"{name}: {traceback.format_exc(-8)}")
    assert not faults, "\n".join([*faults, f"{len(faults)} of {len(FORMS[group])} forms failed"])
    return facts


def a_population_trains_and_its_winner_plays_on_a_cpu(bench: Bench) -> dict:
    import gymnasium as gym

    slow = [] if bench.is_real else ["compile=eager"]
    sweep = bench.run("pbt", EXAMPLES / "pbt.yaml", "num_gpus=0.25", "env=CartPole-v1", *slow)
    runs = bench.passing(sweep)
    packtune.export(bench.scratch / "pbt", bench.scratch / "best")
    env = gym.make("CartPole-v1")
    policy, seen, steps = packtune.load_policy(bench.scratch / "best", env), env.reset(seed=0)[0], 0
    while not any((step := env.step(policy(seen)))[2:4]):
        seen, steps = step[0], steps + 1
    assert steps > 100, steps
    return {"steps_balanced": steps, "notes": notes(runs)}


def a_tournament_rates_runs_from_the_card(bench: Bench) -> dict:
    bench.require("pettingzoo")
    params = _PPO | {"lr": {"grid": [1e-7, 1e-2]}, "fcnet_hiddens": [16]}
    keys = {"self_play": {"opponent": "random"}, "seeds": 2, "stop": {"iterations": 20}}
    sweep = bench.run("duel", bench.spec(params, env=f"{AGENTS}:Duel", **keys))
    assert sweep.configs["rating"].notna().all()
    return {"notes": notes(bench.passing(sweep))}


def an_own_trainer_is_held_to_its_share(bench: Bench) -> None:
    """It takes more than an eighth of the card, and less than a quarter."""
    params = {"num_gpus": 0.125, "part": 0.14, "marker": str(bench.scratch / "raised")}
    spec = {"trainer": f"{FAULTS}:hoard", "params": params, "seeds": 1, "stop": {"steps": 2}}
    assert bench.passing(bench.run("own", spec))["gpu_share"].tolist() == [0.25]
