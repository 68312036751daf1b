"""Several agents beside the env alone and RLlib's PPO, VMAS's stacks, and a self-play sweep."""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch
from contenders import HERE
from env_speed import STACK, Contenders, Round, rates, report
from mpe2 import simple_spread_v4
from pettingzoo.classic import tictactoe_v3
from scipy import stats
from timing import PACKTUNE, machine, print_table, timed

import packtune
from packtune.cluster.embedded.start import embedded_ray
from packtune.resources.machines.nodes import this_machine

SPREAD, STEPS, SEEDS, LAST_EPISODES = "mpe2.simple_spread_v4:parallel_env", 60_000, 4, 240
SAME = {
    "num_envs_per_env_runner": 8,
    "train_batch_size": 2000,
    "minibatch_size": 256,
    "num_epochs": 5,
    "fcnet_hiddens": [64, 64],
    "lr": 1e-3,
    "gamma": 0.95,
    "lambda_": 0.95,
    "clip_param": 0.2,
    "vf_loss_coeff": 0.5,
    "vf_clip_param": 1e9,
    "use_kl_loss": False,
}
"""The settings of both sides. A batch counts steps of the env, and a minibatch those of agents."""
GAMES = 2000


def spread_alone() -> Round:
    env = simple_spread_v4.parallel_env()
    env.reset(seed=0)
    drawn = np.random.default_rng(0).integers(5, size=(STACK * 2000, len(env.agents))).tolist()
    actions = [dict(zip(env.agents, each, strict=True)) for each in drawn]

    def play() -> int:
        for action in actions:
            env.step(action)
            if not env.agents:
                env.reset()
        return len(actions)

    return play


@contextlib.contextmanager
def rllib(seed: int, returns: list[tuple[float, int]]) -> Iterator[Round]:
    """RLlib's PPO with one shared policy. Each iteration adds its mean return and its episodes."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune import register_env

    register_env("spread", lambda _: ParallelPettingZooEnv(simple_spread_v4.parallel_env()))
    settings = dict(SAME)
    algorithm = (
        PPOConfig()
        .environment("spread")
        .env_runners(
            num_env_runners=0, num_envs_per_env_runner=settings.pop("num_envs_per_env_runner")
        )
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config={"fcnet_hiddens": settings.pop("fcnet_hiddens")})
        .training(train_batch_size_per_learner=settings.pop("train_batch_size"), **settings)
        .debugging(seed=seed, log_level="ERROR")
        .build_algo()
    )

    def train() -> int:
        sampled = algorithm.train()["env_runners"]
        returns.append((sampled["episode_return_mean"], sampled["num_episodes"]))
        return int(sampled["num_env_steps_sampled"])

    try:
        yield train
    finally:
        algorithm.stop()


def speed() -> None:
    with embedded_ray(this_machine()), rllib(0, []) as theirs, Contenders() as ours:
        contenders = {
            "the env alone": spread_alone(),
            "packtune": ours.packtune(SPREAD, SAME),
            "`preset: fast`": ours.packtune(SPREAD, {}, keys={"preset": "fast"}),
            "`central_value`": ours.packtune(SPREAD, SAME | {"central_value": True}),
            "RLlib": theirs,
        }
        report("simple_spread, one core", rates(contenders, rounds=5), "the env alone", "RLlib")


def vmas() -> None:
    """The first iterations are not timed, since no episode ends in them."""
    fast = {"preset": "fast"}
    for env in ("vmas/balance", "vmas/navigation", "vmas/simple_spread"):
        with Contenders() as ours:
            with mock.patch("packtune.envs.vmas.sharing.why_not_shared", return_value="asked"):
                contenders = {"a simulator each": ours.packtune(env, {}, keys=fast)}
            contenders["one simulator"] = ours.packtune(env, {}, keys=fast)
            for train in 2 * list(contenders.values()):
                train()
            report(f"{env}, {STACK} runs on one core", rates(contenders), "a simulator each")


def _our_returns(params: dict, keys: dict | None = None) -> list[float]:
    with Contenders() as ours:
        ours.packtune(SPREAD, params, SEEDS, keys=keys)
        steps, episodes = 0, {}
        while steps < STEPS - SAME["train_batch_size"] / 2:
            for key, result in ours.trainer.iterate().items():
                episodes.setdefault(key, []).extend(result.episodes["return"])
            steps += result.steps
    return [np.mean(each[-LAST_EPISODES:]) for each in episodes.values()]


def _their_return(seed: int) -> float:
    steps, returns = 0, []
    with rllib(seed, returns) as train:
        while steps < STEPS:
            steps += train()
    means, counts = np.array(returns[::-1]).T
    last = counts.cumsum() <= LAST_EPISODES
    return np.average(means[last], weights=counts[last])


def returns() -> None:
    """Nothing is timed here, so the two sides train at once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as beside:
        ours = beside.map(_our_returns, [SAME, {}], [None, {"preset": "fast"}])
        with embedded_ray(this_machine()):
            theirs = [_their_return(seed) for seed in range(SEEDS)]
        found = dict(zip(["packtune", "`preset: fast`", "RLlib"], [*ours, theirs], strict=True))
    rows = []
    for name, each in found.items():
        low, high = stats.t.interval(0.95, len(each) - 1, np.mean(each), stats.sem(each))
        rows.append([name, str(len(each)), f"{np.mean(each):.1f} ({low:.1f} to {high:.1f})"])
    print()
    print_table([f"simple_spread, {STEPS:,} steps", "seeds", "return (95% interval)"], rows)


def results_against_random(policy, seat: str) -> np.ndarray:
    """Played in PettingZoo's own loop, so that nothing of packtune's counts the games."""
    env, generator, results = tictactoe_v3.env(), np.random.default_rng(0), []
    for _ in range(GAMES):
        env.reset()
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                results += [reward] if agent == seat else []
                env.step(None)
            elif agent == seat:
                env.step(policy(observation, agent=agent))
            else:
                env.step(generator.choice(np.flatnonzero(observation["action_mask"])))
    return np.array(results)


def game() -> None:
    with tempfile.TemporaryDirectory() as out:
        spec = HERE.parent / "examples" / "tic_tac_toe.yaml"
        seconds = timed([*PACKTUNE, "run", str(spec), "--out", out]).seconds
        sweep = packtune.load(out)
        print(f"\n{spec.name} took {seconds:.0f} s.\n")
        shown = [name for name in sweep.configs if name in ("lr", "score") or "rating" in name]
        print(sweep.configs[shown].to_string(), end="\n\n")
        packtune.export(out, f"{out}/best", onnx=False)
        policy = packtune.load_policy(f"{out}/best", tictactoe_v3.env())
    rows = []
    for seat in ("player_1", "player_2"):
        results = results_against_random(policy, seat)
        rows.append([seat, *(f"{np.mean(results == each):.1%}" for each in (1, 0, -1))])
    print_table(
        [f"the winner, in {GAMES:,} games against random play", "won", "drawn", "lost"], rows
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (game, returns, speed, vmas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    print(machine())
    torch.set_num_threads(1)
    for name in (each for each in parts if each in chosen):
        if name in ("speed", "vmas"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        parts[name]()
