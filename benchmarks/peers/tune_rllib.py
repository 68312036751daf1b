"""A spec's sweep as one writes it without packtune: Tune over RLlib's PPO, a trial to a core.

Usage: tune_rllib.py SPEC.json. The last line printed is JSON, with an entry for each run.
"""

import json
import sys
import tempfile
from pathlib import Path

from packtune.cluster.embedded.start import private_start

spec = json.loads(Path(sys.argv[1]).read_text())
params = spec["params"]

with private_start(), tempfile.TemporaryDirectory() as storage:
    import ray
    from ray import tune
    from ray.rllib.algorithms.ppo import PPO, PPOConfig

    ray.init(address="local", include_dashboard=False)
    config = (
        PPOConfig()
        .environment(spec["env"])
        .env_runners(num_env_runners=0, num_envs_per_env_runner=params["num_envs_per_env_runner"])
        .learners(num_gpus_per_learner=params["num_gpus"])
        .training(
            lr=tune.grid_search(params["lr"]["grid"]),
            train_batch_size_per_learner=params["train_batch_size"],
            minibatch_size=params["minibatch_size"],
            num_epochs=params["num_epochs"],
            vf_loss_coeff=params["vf_loss_coeff"],
        )
        .rl_module(model_config={"fcnet_hiddens": params["fcnet_hiddens"]})
        .debugging(seed=tune.grid_search(spec["seeds"]))
    )
    results = tune.Tuner(
        PPO,
        param_space=config,
        run_config=tune.RunConfig(
            storage_path=storage,
            stop={"num_env_steps_sampled_lifetime": spec["stop"]["steps"]},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    runs = []
    for result in results:
        # RLlib reports each iteration's episodes alone, so gather about the last hundred.
        curve = result.metrics_dataframe[::-1]
        counts = curve["env_runners/num_episodes"].fillna(0)
        counts = counts[counts.cumsum() - counts < 100]
        total = (curve["env_runners/episode_return_mean"] * counts).sum()
        runs.append(
            {
                "lr": result.config["lr"],
                "score": total / counts.sum(),
                "steps": result.metrics["num_env_steps_sampled_lifetime"],
                "core_seconds": result.metrics["time_total_s"],
            }
        )
    ray.shutdown()
print(json.dumps(runs))
