"""A user's program, written against the first release. It must run unchanged in every later one.

It uses every public name, argument, command, flag and spec key of that release. Run it in an empty
folder: `program.py python`, `program.py commands`, or `program.py cluster HOST:PORT JOBS_URL`.
"""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pandas as pd

import analysis
import sweeps

PARAMS = {"fcnet_hiddens": [8], "num_envs_per_env_runner": 4, "num_epochs": 1, "minibatch_size": 32}
SPEC = {
    "name": "pinned",
    "env": "CartPole-v1",
    "params": PARAMS | {"lr": {"grid": [1e-3, 1e-2]}, "train_batch_size": 128, "num_gpus": 1},
    "stop": {"iterations": 2, "window": 2},
    "checks": {"reward": 1},
}
EVERY_KEY = {
    "name": "every key",
    "env": f"{__file__}:Drift",
    "env_config": {"push": 0.25},
    "algorithm": "PPO",
    "engine": "auto",
    "params": {
        "lr": {"loguniform": [1e-4, 1e-2]},
        "gamma": {"one_minus_loguniform": [0.9, 0.999]},
        "lambda": {"uniform": [0.5, 1], "when": {"lr": {"min": 1e-4, "max": 1}}},
        "num_epochs": {"int": [1, 3]},
        "train_batch_size_per_learner": {"logint": [256, 512]},
        "minibatch_size": {"pow2": [16, 64]},
        "use_kl_loss": {"choice": [True, False]},
        "clip_param": {"value": 0.2, "when": {"use_kl_loss": [True]}},
        "env_config.push": {"grid": [0.25, 0.5]},
        "num_gpus_per_learner": "1/4",
    },
    "rllib": {},
    "exclude": [{"num_epochs": 3, "use_kl_loss": False}],
    "seeds": [3, 4],
    "search": {
        "method": "optuna",
        "samples": 4,
        "seed": 1,
        "objective": "auc",
        "sampler": "tpe",
        "batch": 2,
        "overlap": True,
        "halving": {"factor": 2, "rungs": 1},
    },
    "stop": {"steps": 1000, "iterations": 9, "seconds": 60, "reward": 0, "window": 5},
    "checks": {
        "reward": {"target": -9, "configs": "all", "within_steps": 900},
        "reruns": 1,
        "confirm_seeds": 1,
        "finalists": 1,
    },
    "packing": {
        "max_stack": 4,
        "spread": False,
        "max_trials": 3,
        "max_gpus": 2,
        "accelerator": "H100",
    },
    "recovery": {
        "retries": 1,
        "stall_seconds": 60,
        "checkpoint_seconds": 5,
        "checkpoint_disk": "1GiB",
    },
    "setup": f"{__file__}:set_up",
    "loggers": ["tensorboard", "wandb", "mlflow"],
}


class Drift(sweeps.TorchEnv):
    observation_space = gym.spaces.Box(-10, 10, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    noise_size = 1
    max_episode_steps = 10
    needs_gpu = False

    def __init__(self, push=0.5):
        self.push = push

    def reset(self, noise):
        return 2 * noise - 1

    def step(self, state, action, noise):
        state = state + self.push * action
        return state, -state[:, 0].abs(), state[:, 0].abs() > 10

    def observe(self, state):
        return state / 2


def set_up():
    return None


def python_interface():
    sweep = sweeps.run(
        spec=SPEC | {"env": f"{__file__}:Drift", "checks": {"reward": -100}},
        out=Path("sweep"),
        overrides=["seeds=3"],
        cpus=1,
        simulate_gpus=1,
        address=None,
        retry_failed=True,
    )
    assert isinstance(sweep, analysis.Sweep)
    assert (sweep.complete, sweep.spec["name"]) == (True, "pinned")
    assert Path(sweep.location) == Path("sweep").absolute()
    assert (len(sweep.configs), len(sweep.runs), len(sweep.history)) == (2, 6, 12)
    assert analysis.load(location="sweep").runs.equals(sweep.runs)
    both = analysis.load_many(locations=["sweep", "sweep"], frame="configs")
    assert (len(both), set(both["sweep"]), set(both["location"])) == (
        4,
        {"pinned"},
        {sweep.location},
    )

    for verdict in analysis.check(sweep=sweep):
        assert isinstance(verdict, analysis.Verdict)
        assert verdict.passed
        assert verdict == analysis.Verdict(
            check=verdict.check, outcome="pass", detail=verdict.detail
        )
    best, other = sweep.configs["config_id"]
    assert 0 <= analysis.probability_better(sweep=sweep, first=best, second=other) <= 1
    assert list(analysis.importances(sweep=sweep).index) == ["lr"]
    assert list(analysis.compare(sweep=sweep, parameter="lr")["runs"]) == [3, 3]

    remarks = sweeps.export(folder="sweep", output="best", config_id=other, onnx=False)
    assert all(isinstance(remark, str) for remark in remarks)
    written = {"spec.yaml", "rllib_config.py", "policy.safetensors", "study.db"}
    assert {path.name for path in Path("best").iterdir()} == written
    act = sweeps.load_policy(folder="best", env=Drift())
    assert Drift.action_space.contains(act(Drift.observation_space.sample()))

    for name in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1"):
        assert gym.make(f"packtune/{name}").observation_space == gym.make(name).observation_space
        assert len(gym.make_vec(f"packtune/{name}", 2).reset(seed=0)[0]) == 2
    assert "packtune/GpuCartPole-v0" in gym.registry
    assert issubclass(sweeps.SweepError, RuntimeError)
    assert issubclass(sweeps.BadInput, ValueError)
    problems = []
    try:
        sweeps.run(SPEC | {"sedes": 2}, "never")
    except sweeps.BadInput as error:
        problems = error.problems
    assert len(problems) == 1


def packtune(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "packtune", *arguments], capture_output=True)
    assert done.returncode == status, (arguments, done.stdout, done.stderr)
    return done.stdout.decode()


def commands():
    Path("spec.json").write_text(json.dumps(SPEC))
    Path("every-key.json").write_text(json.dumps(EVERY_KEY))
    assert packtune("--version").startswith("packtune ")
    assert "submit" in packtune("--help")

    described = ["--gpus", "2", "--cpus", "8", "--nodes", "2", "--memory", "64GiB"]
    described += ["--gpu-memory", "40GiB", "--set", "seeds=4"]
    plan = json.loads(packtune("plan", "spec.json", *described, "--json"))
    counts = [plan[key] for key in ("configs", "runs", "trials", "concurrent_trials", "limited_by")]
    assert counts == [2, 8, 4, 4, "GPU"]
    assert plan["trial_kinds"][0]["bundles"][0]["GPU"] == 1
    assert {"reruns", "simulated", "widened_to", "skipped", "hint", "warnings"} < plan.keys()
    node = "cpus=16,gpus=4,memory=64GiB,gpu_memory=80GiB,accelerator=H100,count=2"
    assert "3 trials at once" in packtune("plan", "every-key.json", "--node", node)
    assert "simulated" in packtune("plan", "spec.json", "--simulate-gpus", "1")

    local = ["--cpus", "1", "--simulate-gpus", "1"]
    packtune("run", "spec.json", "--out", "out", "--set", "lr=1e-3", "--retry-failed", *local)
    packtune("run", "spec.json", "--out", "out", "--set", "gamma=2", *local, status=2)
    assert "PASS" in packtune("check", "out")
    (run,) = csv.DictReader(
        io.StringIO(packtune("report", "out", "--format", "csv", "--frame", "runs"))
    )
    assert "PASS" in packtune("verify", "out", "--run", run["run_id"], "--code", ".", *local)
    for format in ("table", "json", "markdown", "html"):
        assert run["config_id"] in packtune(
            "report", "out", "--format", format, "--frame", "configs"
        )
    packtune("report", "out", "--format", "parquet", "--frame", "history", "--output", "history")
    assert len(pd.read_parquet("history")) == 4
    packtune("export", "out", "--output", "exported", "--config", run["config_id"])
    assert Path("exported/policy.safetensors").exists()


def cluster(head, jobs):
    Path("spec.json").write_text(json.dumps(SPEC))
    out, simulated = str(Path("out").absolute()), ["--simulate-gpus", "1"]
    assert "2 runs" in packtune("plan", "spec.json", "--address", head, *simulated)
    packtune("run", "spec.json", "--out", out, "--address", head, *simulated)
    assert "PASS" in packtune("verify", out, "--address", head, *simulated)
    assert sweeps.run("spec.json", out, address=head, simulate_gpus=1).complete

    options = ["--set", "seeds=2", "--pip", "numpy", "--env", "A=b", "--env", "HOME", "--wait"]
    options += ["--retry-failed", *simulated]
    job = packtune("submit", "spec.json", "--address", jobs, "--out", out, *options).strip()
    assert "succeeded" in packtune("status", job, "--address", jobs)
    assert "4 finished" in packtune("logs", job, "--address", jobs)
    assert "4 finished" in packtune("logs", job, "--follow", "--address", jobs)
    packtune("stop", job, "--address", jobs)


if __name__ == "__main__":
    {"python": python_interface, "commands": commands, "cluster": cluster}[sys.argv[1]](
        *sys.argv[2:]
    )
