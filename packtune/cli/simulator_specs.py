"""What `init` writes for a simulator on a GPU, which steps a thousand envs as quickly as one."""

from packtune.hyperparameters.env_facts import EnvFacts

# Near the settings that Isaac Lab's own tasks have for rsl_rl: short rollouts of many envs.
_ENVS, _ENVS_WITH_IMAGES, _ROLLOUT, _MINIBATCHES, _ITERATIONS = 1024, 128, 24, 4, 1000


def _envs(algorithm: str, facts: EnvFacts) -> int:
    if algorithm != "PPO" or not (facts.simulation and facts.needs_gpu):
        return 0
    return _ENVS_WITH_IMAGES if facts.images else _ENVS


def simulator_rows(algorithm: str, facts: EnvFacts) -> list[tuple[str, str]]:
    """The lines under `params`, each with its comment. There are none for any other env."""
    if not (envs := _envs(algorithm, facts)):
        return []
    rows = [
        ("lr: {grid: [3e-4, 1e-3]}", ""),
        (f"num_envs_per_env_runner: {envs}", "for each run; a trial's runs share one simulator"),
        (f"train_batch_size: {envs * _ROLLOUT}", f"{_ROLLOUT} steps of each env"),
        (f"minibatch_size: {envs * _ROLLOUT // _MINIBATCHES}", ""),
    ]
    return rows + ([] if facts.images else [("fcnet_hiddens: [256, 128]", "")])


def simulator_steps(algorithm: str, facts: EnvFacts) -> int:
    """The `stop.steps` that go with `simulator_rows`, or 0."""
    return _envs(algorithm, facts) * _ROLLOUT * _ITERATIONS
