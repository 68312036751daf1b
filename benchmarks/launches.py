"""The host's launches, and its waits for the GPU, in one step of each algorithm's envs.

It needs no GPU: a stand-in plays the GPU's code path on the CPU. A kernel, a copy and the replay of
a whole graph each count as one. The count is that of whole iterations, over their steps.
"""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

from packtune.engines.base import start_trainer
from packtune.engines.process_facts import GPU_PATH
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.sweeps.preparation.preparing import prepare

_PPO = {"train_batch_size": 1024, "num_envs_per_env_runner": 8, "num_epochs": 4}
_REPLAY = {"steps_per_iteration": 100, "num_steps_sampled_before_learning_starts": 0}
_PHASES = {"updates_per_batch": 4, "skips": 0, "n_pi": 1, "retune_epochs": 1}
ALGORITHMS = {
    "PPO": ("PPO", _PPO | {"minibatch_size": 256}),
    "PPO with an LSTM": (
        "PPO",
        _PPO | {"minibatch_size": 256, "use_lstm": True, "lstm_cell_size": 8},
    ),
    "PPG": ("PPG", _PPO | _PHASES | {"aux_minibatch_size": 256}),
    "DQN": ("DQN", _REPLAY),
    "SAC": ("SAC", _REPLAY),
    "TD3": ("TD3", _REPLAY),
}
"""On-policy: 16 minibatches after 128 steps, and for PPG a phase too. Else an update each step."""


class Counts(NamedTuple):
    launches: float
    waits: float


def spec_of(name: str, on_host: bool, graphs: bool) -> dict:
    algorithm, params = ALGORITHMS[name]
    env = "Pendulum-v1" if algorithm in ("SAC", "TD3") else "CartPole-v1"
    usual = {"num_gpus": 0, "fcnet_hiddens": [16], "compile": "eager", "cuda_graphs": graphs}
    return {
        "env": env if on_host else f"packtune/{env}",
        "algorithm": algorithm,
        "params": usual | params,
        "stop": {"iterations": 3},
    }


def for_a_step(card, spec: dict, warm_up: int = 2) -> Counts:
    """Count one iteration of a spec, once its graphs are recorded. `card` must be in place."""
    with contextlib.ExitStack() as scope:
        scope.enter_context(mock.patch.dict(os.environ, {GPU_PATH: "1"}))
        # Else so small a net would act on the CPU, with no launches at all.
        scope.enter_context(mock.patch("packtune.hyperparameters.groups.stackable._SMALL_STEP", 0))
        watch = scope.enter_context(contextlib.closing(StallWatch(60, ends_process=False)))
        runs = prepare(spec).runs
        trainer = start_trainer(runs, Allocation(), {}, watch)
        scope.callback(trainer.close)
        for _ in range(warm_up):
            trainer.iterate()
        assert not trainer.notes, trainer.notes
        with card.counting():
            trainer.iterate()
    steps = runs[0].params.rollout_length
    return Counts(card.launches / steps, card.waits / steps)


def main() -> None:
    from stand_in_card import Card
    from timing import print_table

    rows = []
    for name in ALGORITHMS:
        for on_host in (False, True):
            rows.append([name, "on the host" if on_host else "a TorchEnv"])
            for graphs in (True, False):
                with Card(only_counts=True).in_place() as card:
                    counts = for_a_step(card, spec_of(name, on_host, graphs))
                rows[-1] += [f"{counts.launches:,.1f}"]
                rows[-1] += [f"{counts.waits:.2f}", f"{card.largest_graph:,}"] * graphs
    columns = ["launches", "waits", "kernels of the largest graph", "launches without graphs"]
    print_table(["algorithm", "env", *columns], rows)


if __name__ == "__main__":
    main()
