"""The fused engine: the runs of a trial as lanes of one stack."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packtune.search_spaces.configs import Run
from packtune.search_spaces.parameters import Params
from packtune.search_spaces.rules import EnvFacts
from packtune.sweeps.devices import claim, dtype_name
from packtune.sweeps.engines.base import Broken, Progress, Site, State
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.distributions import distribution_for
from packtune.sweeps.engines.fused.evaluation import Evaluator
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.learner import Learner
from packtune.sweeps.engines.fused.loss import STATISTICS
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.numbers import numbers_at, value_at
from packtune.sweeps.engines.fused.rollout import Rollout, Sampler
from packtune.sweeps.engines.fused.stack_envs import stack_envs
from packtune.sweeps.envs.episodes import EpisodeTally
from packtune.sweeps.envs.source import facts_of
from packtune.sweeps.seeding import Stream, generator
from packtune.sweeps.stalls import StallWatch


def build_model(params: Params, env: EnvFacts) -> StackedMlp:
    deviations = env.action_size if env.actions == "continuous" else 0
    free = deviations if params["free_log_std"] else 0
    return StackedMlp(
        env.observation_size,
        params["fcnet_hiddens"],
        env.action_size + deviations - free,
        params["fcnet_activation"],
        params["vf_share_layers"],
        free,
    )


class FusedEngine:
    """`state` holds every tensor that outlives an iteration, with the lane as its first axis."""

    def __init__(
        self, runs: Sequence[Run], site: Site, saved: Mapping[str, State], watch: StallWatch
    ) -> None:
        config = runs[0].config
        self._params = params = config.params
        modes = params["precision"], params["inference_precision"]
        self._claim = claim(site.share, site.simulated, *modes)
        self._device = device = self._claim.device
        self._envs = stack_envs(config, params["num_envs_per_env_runner"], site, device, watch)
        self.model = build_model(
            params, facts_of(self._envs.observation_space, self._envs.action_space)
        )
        distribution = distribution_for(self._envs.action_space, device)
        self.sampler = Sampler(params, self.model, distribution, self._envs)
        self.learner = Learner(params, self.model, distribution)
        self._evaluator = None
        if params["evaluation_interval"]:
            envs = stack_envs(config, params["evaluation_duration"], site, device, watch)
            self._evaluator = Evaluator(params, self.model, distribution, envs)
        self.inexact: set[str] = set()
        self._lanes = [Lane(run) for run in runs]
        if self._claim.on_gpu:
            self._lanes += [Lane(runs[0], active=False) for _ in range(site.lanes - len(runs))]
        self._first_size = len(self._lanes)
        arrays = [
            self._restored(lane, saved[lane.run.key])
            if lane.active and lane.run.key in saved
            else self._fresh(lane)
            for lane in self._lanes
        ]
        stacked = {name: np.stack([each[name] for each in arrays]) for name in arrays[0]}
        self._tally = EpisodeTally(stacked.pop("episode_returns"), stacked.pop("episode_lengths"))
        self.state = {name: torch.from_numpy(each).to(device) for name, each in stacked.items()}
        self._claim.confirm(self.state["weights"])

    def _opened(self, lane: Lane) -> dict[str, np.ndarray]:
        count = self._params["num_envs_per_env_runner"]
        return self._envs.open(lane) | {
            "done": np.zeros(count, bool),
            "episode_returns": np.zeros(count),
            "episode_lengths": np.zeros(count, np.int64),
        }

    def _fresh(self, lane: Lane) -> dict[str, np.ndarray]:
        arrays = self._opened(lane) | self.learner.initial_state(lane.run.config.params)
        arrays["weights"] = self.model.initial(generator(lane.run.seed, Stream.WEIGHTS))
        if self._params["normalize_observations"]:
            features = arrays["observation"].shape[1]
            arrays["observation_moments"] = normalisers.initial_moments(features)
        return arrays

    def _restored(self, lane: Lane, saved: State) -> dict[str, np.ndarray]:
        lane.steps, lane.iterations = saved["steps"], saved["iterations"]
        for stream, drawn in lane.streams.items():
            drawn.bit_generator.state = saved["streams"][stream.name]
        if self._envs.reopen(lane, saved["envs"]):
            return dict(saved["arrays"])
        self.inexact.add(lane.run.key)
        return dict(saved["arrays"]) | self._opened(lane)

    def _index(self, key: str) -> int:
        return next(i for i, lane in enumerate(self._lanes) if lane.active and lane.run.key == key)

    def policy(self, key: str) -> dict[str, np.ndarray]:
        index = self._index(key)
        tensors = self.model.named_policy(self.state["weights"][index : index + 1])
        if "observation_moments" in self.state:
            tensors["observation_moments"] = self.state["observation_moments"][index]
        return {name: np.ascontiguousarray(each.cpu()) for name, each in tensors.items()}

    def save(self, key: str) -> State:
        index = self._index(key)
        lane = self._lanes[index]
        arrays = {name: tensor[index].cpu().numpy().copy() for name, tensor in self.state.items()}
        arrays["episode_returns"] = self._tally.returns[index].copy()
        arrays["episode_lengths"] = self._tally.lengths[index].copy()
        envs = self._envs.save(lane)
        return {
            "exact": envs is not None,
            "steps": lane.steps,
            "iterations": lane.iterations,
            "arrays": arrays,
            "streams": {name.name: each.bit_generator.state for name, each in lane.streams.items()},
            "envs": envs,
        }

    def iterate(self) -> dict[str, Progress | Broken]:
        started = time.perf_counter()
        rollout = self.sampler.collect(self._lanes, self.state)
        sampled = time.perf_counter()
        order = np.empty((len(self._lanes), *self.learner.order_shape), np.int32)
        for lane, out in zip(self._lanes, order, strict=True):
            self.learner.draw_order(lane.streams[Stream.SHUFFLE], out)
        progress = [(lane.run.config.params, lane.steps) for lane in self._lanes]
        statistics = self.learner.update(
            self.state,
            rollout,
            torch.from_numpy(order).to(self._device),
            numbers_at(progress, self._device),
            clips=any(params["grad_clip"] for params, _ in progress),
        )
        statistics = torch.cat([statistics, self.state["kl_coeff"], self.state["scale"]], 1).cpu()
        timings = {
            "sample_seconds": sampled - started,
            "learn_seconds": time.perf_counter() - sampled,
        }
        return self._outcomes(rollout, statistics.tolist(), timings)

    def _outcomes(
        self, rollout: Rollout, statistics: list[list[float]], timings: dict[str, float]
    ) -> dict[str, Progress | Broken]:
        rewards, done, real = (
            each.cpu().numpy() for each in (rollout.rewards, rollout.done, rollout.real)
        )
        episodes = self._tally.add(*(each.swapaxes(0, 1) for each in (rewards, done, real)))
        weights, steps = self.state["weights"].cpu().numpy(), real.sum(axis=(1, 2)).tolist()
        names = [*STATISTICS, "kl_coeff"] + ["loss_scale"] * (
            self._params["precision"] == "fp16-mixed"
        )
        evaluations = self._evaluate()
        outcomes: dict[str, Progress | Broken] = {}
        for index, lane in enumerate(self._lanes):
            if not lane.active:
                continue
            if lane.failure:
                outcomes[lane.run.key] = Broken("failed", lane.failure)
                continue
            row = dict(zip(names, statistics[index], strict=False))
            row["learning_rate"] = value_at(lane.run.config.params, "lr", lane.steps)
            lane.steps += steps[index]
            outcomes[lane.run.key] = (
                Progress(
                    steps[index],
                    episodes[index],
                    row | timings | evaluations[index],
                    weights[index],
                )
                if np.isfinite(rewards[index]).all()
                else Broken("diverged", "the env gave a reward that is not finite")
            )
        return outcomes

    def _evaluate(self) -> list[dict[str, float]]:
        interval, began = self._params["evaluation_interval"], time.perf_counter()
        for lane in self._lanes:
            lane.iterations += 1
        due = [
            bool(interval) and lane.active and not lane.iterations % interval
            for lane in self._lanes
        ]
        if not self._evaluator or not any(due):
            return [{} for _ in due]
        scores = self._evaluator.scores(self._lanes, due, self.state)
        timing = {"evaluation_seconds": time.perf_counter() - began}
        return [
            {"evaluation_score": score} | timing if wanted else {}
            for score, wanted in zip(scores, due, strict=True)
        ]

    def drop(self, keys: Collection[str]) -> None:
        """On a GPU the stack keeps its shape, because the choice of kernels follows it."""
        for lane in self._lanes:
            if lane.run.key in keys:
                lane.close()
        if keys and not self._claim.on_gpu:
            kept = [index for index, lane in enumerate(self._lanes) if lane.active]
            self._lanes = [self._lanes[index] for index in kept]
            self.state = {name: tensor[kept] for name, tensor in self.state.items()}
            self._tally = EpisodeTally(self._tally.returns[kept], self._tally.lengths[kept])

    def actors(self) -> list[dict[str, Any]]:
        return [self._claim.facts("main")]

    def computed_in(self) -> dict[str, Any]:
        seen = {
            "learner_dtype": self.learner.computed_in,
            "inference_dtype": self.sampler.computed_in,
        }
        dtypes = {name: dtype_name(dtype) for name, dtype in seen.items() if dtype}
        return {"device": str(self._device), "stack_size": self._first_size} | dtypes

    def close(self) -> None:
        self.drop({lane.run.key for lane in self._lanes})
        self.state = {}
