"""The fused engine: the runs of a trial as lanes of one stack."""

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packtune.analysis.scores import Episode
from packtune.search_spaces.configs import Run
from packtune.sweeps.devices import allow_tf32, claim, dtype_name
from packtune.sweeps.engines.base import Broken, Progress, Site, State
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.assembly import Parts
from packtune.sweeps.engines.fused.capture import Replayed
from packtune.sweeps.engines.fused.evaluation import Evaluation, Evaluator, quotas
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.loss import STATISTICS
from packtune.sweeps.engines.fused.numbers import numbers_of, value_at
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.stack_envs import stack_envs
from packtune.sweeps.engines.fused.transfers import PhaseClock, to_device, to_host
from packtune.sweeps.envs.episodes import EpisodeTally
from packtune.sweeps.seeding import Stream, generator
from packtune.sweeps.stalls import StallWatch

# The entries of the state that make up a policy. `restore_best` keeps a copy of each.
_ACTING, _BEST = ("weights", "observation_moments"), "best_"
_MODES = ("precision", "aux_precision", "inference_precision")


class FusedEngine:
    """`state` holds every tensor that outlives an iteration, with the lane as its first axis."""

    def __init__(
        self, runs: Sequence[Run], site: Site, saved: Mapping[str, State], watch: StallWatch
    ) -> None:
        config = runs[0].config
        self._params = params = config.params
        modes = [value for name, value in params.items() if name in _MODES]
        self._claim = claim(site.share, site.simulated, *modes)
        allow_tf32(params["precision"])
        self._device = device = self._claim.device
        self._keeps_size = self._claim.on_gpu or params["cuda_graphs"]
        self._lanes = [Lane(run) for run in runs]
        if self._keeps_size:
            self._lanes += [Lane(runs[0], active=False) for _ in range(site.lanes - len(runs))]
        self._first_size = len(self._lanes)
        self._envs = stack_envs(config, params["num_envs_per_env_runner"], site.env, device, watch)
        stack = [lane.run.config.params for lane in self._lanes]
        self.parts = parts = Parts(stack, self._envs, site.env.folder, device)
        self._evaluator = None
        if params["evaluation_interval"]:
            envs = stack_envs(config, len(quotas(params)), site.env, device, watch)
            self._evaluator = Evaluator(params, parts.model, parts.distribution, envs)
        self._replayed: Replayed | None = None
        self.inexact: set[str] = set()
        self.notes = [parts.mode.note] if parts.mode.note else []
        arrays = [
            self._restored(lane, saved[lane.run.key])
            if lane.active and lane.run.key in saved
            else self._fresh(lane)
            for lane in self._lanes
        ]
        stacked = {name: np.stack([each[name] for each in arrays]) for name in arrays[0]}
        self._tally = EpisodeTally(stacked.pop("episode_returns"), stacked.pop("episode_lengths"))
        self.state = {name: torch.tensor(each, device=device) for name, each in stacked.items()}
        self._claim.confirm(self.state["weights"])

    def _opened(self, lane: Lane) -> dict[str, np.ndarray]:
        count = self._params["num_envs_per_env_runner"]
        return self._envs.open(lane) | {
            "done": np.zeros(count, bool),
            "episode_returns": np.zeros(count),
            "episode_lengths": np.zeros(count, np.int64),
        }

    def _fresh(self, lane: Lane) -> dict[str, np.ndarray]:
        parts = self.parts
        arrays = self._opened(lane) | parts.learner.initial_state(lane.run.config.params)
        if parts.auxiliary:
            arrays |= parts.auxiliary.descent.optimiser.initial_state(parts.model.size)
        arrays["weights"] = parts.model.initial(generator(lane.run.seed, Stream.WEIGHTS))
        if self._params["normalize_observations"]:
            features = arrays["observation"].shape[1]
            arrays["observation_moments"] = normalisers.initial_moments(features)
        if self._params["restore_best"]:
            arrays |= {_BEST + name: arrays[name] for name in _ACTING if name in arrays}
        return arrays

    def _restored(self, lane: Lane, saved: State) -> dict[str, np.ndarray]:
        lane.restore(saved)
        if self._envs.reopen(lane, saved["envs"]):
            return dict(saved["arrays"])
        self.inexact.add(lane.run.key)
        return dict(saved["arrays"]) | self._opened(lane)

    def _index(self, key: str) -> int:
        return next(i for i, lane in enumerate(self._lanes) if lane.active and lane.run.key == key)

    def policy(self, key: str) -> dict[str, np.ndarray]:
        index = self._index(key)
        prefix = "" if self._lanes[index].experience.best_score is None else _BEST
        tensors = self.parts.model.named_policy(self.state[f"{prefix}weights"][index : index + 1])
        if "observation_moments" in self.state:
            tensors["observation_moments"] = self.state[f"{prefix}observation_moments"][index]
        return {name: np.ascontiguousarray(each.detach().cpu()) for name, each in tensors.items()}

    def save(self, key: str) -> State:
        index = self._index(key)
        lane = self._lanes[index]
        arrays = {name: tensor[index].cpu().numpy().copy() for name, tensor in self.state.items()}
        arrays["episode_returns"] = self._tally.returns[index].copy()
        arrays["episode_lengths"] = self._tally.lengths[index].copy()
        envs = self._envs.save(lane)
        return lane.saved() | {"exact": envs is not None, "arrays": arrays, "envs": envs}

    def is_movable(self) -> bool:
        """Under torch's compiler each half of a stack would compile again."""
        return self.parts.mode.name != "torch" and all(map(self._envs.is_movable, self._lanes))

    def iterate(self) -> dict[str, Progress | Broken]:
        parts, lanes, state = self.parts, self._lanes, self.state
        clock = PhaseClock(self._device)
        played = {name: state[name].clone() for name in _ACTING if _BEST + name in state}
        rollout = parts.sampler.collect(lanes, state)
        clock.ended("sample")
        order = np.empty((len(lanes), *parts.learner.order_shape), np.int32)
        for lane, out in zip(lanes, order, strict=True):
            parts.learner.draw_order(lane.streams[Stream.SHUFFLE], out)
        numbers = numbers_of(lanes, self._device)
        statistics, value_targets = self._update(rollout, to_device(order, self._device), numbers)
        clock.ended("learn")
        phases = {}
        if parts.auxiliary:
            due = parts.auxiliary.keep(lanes, rollout, value_targets)
            allow_tf32(self._params["aux_precision"])
            phases = parts.auxiliary.train(lanes, due, state, parts.tiling, numbers)
            allow_tf32(self._params["precision"])
            clock.ended("auxiliary")
        statistics = torch.cat([statistics, state["kl_coeff"], state["scale"]], dim=1)
        table, weights, *steps = to_host(
            statistics, state["weights"], rollout.rewards, rollout.done, rollout.real
        )
        timings, names = clock.seconds(), [*STATISTICS, "kl_coeff"]
        if not self._envs.on_device:
            timings["env_seconds"] = self._envs.seconds
        if parts.learner.descent.optimiser.scaled:
            names.append("loss_scale")
        rows = [
            dict(zip(names, row, strict=False)) | phases.get(index, {}) | timings
            for index, row in enumerate(table.tolist())
        ]
        return self._outcomes(rows, weights, played, *steps)

    @property
    def _update(self) -> Callable[..., Any]:
        update = functools.partial(self.parts.learner.update, self.state, self.parts.tiling)
        if self._params["cuda_graphs"]:
            self._replayed = self._replayed or Replayed(update)
        return self._replayed or update

    def _outcomes(
        self, rows: list[dict[str, float]], weights: np.ndarray, played: Tensors, *steps: np.ndarray
    ) -> dict[str, Progress | Broken]:
        rewards, _, real = steps
        episodes = self._tally.add(*(each.swapaxes(0, 1) for each in steps))
        counts, finite = real.sum(axis=(1, 2)).tolist(), np.isfinite(rewards).all(axis=(1, 2))
        evaluations, seconds = self._evaluate()
        outcomes: dict[str, Progress | Broken] = {}
        for index, (lane, row) in enumerate(zip(self._lanes, rows, strict=True)):
            key = lane.run.key
            if lane.active and lane.failure:
                outcomes[key] = Broken("failed", lane.failure)
            elif lane.active and not finite[index]:
                outcomes[key] = Broken("diverged", "the env gave a reward that is not finite")
            elif lane.active:
                row |= self._advance(index, counts[index], episodes[index], played)
                score, frames = evaluations.get(index, (None, ()))
                if score is not None:
                    row |= {"evaluation_score": score, "evaluation_seconds": seconds}
                outcomes[key] = Progress(
                    counts[index], episodes[index], row, weights[index], frames
                )
        return outcomes

    def _advance(
        self, index: int, steps: int, episodes: Sequence[Episode], played: Tensors
    ) -> dict[str, float]:
        """Count a lane's iteration, and draw the conclusions. -> more columns of its history."""
        lane = self._lanes[index]
        params, experience = lane.run.config.params, lane.experience
        row = {"learning_rate": value_at(lane, "lr")}
        lane.steps, lane.iterations = lane.steps + steps, lane.iterations + 1
        if params["adaptive_gamma"]:
            row["discount"] = experience.gamma
            experience.adapt_gamma(episodes, params["max_return"])
        if played and experience.is_new_best(episodes):
            for name, tensor in played.items():
                self.state[_BEST + name][index] = tensor[index]
        if experience.best_score is not None:
            row["best_score"] = experience.best_score
        return row

    def _evaluate(self) -> tuple[dict[int, Evaluation], float]:
        interval, began = self._params["evaluation_interval"], time.perf_counter()
        if not self._evaluator:
            return {}, 0
        due = [lane.active and not (lane.iterations + 1) % interval for lane in self._lanes]
        results = self._evaluator.evaluate(self._lanes, due, self.state) if any(due) else []
        return {i: each for i, each in enumerate(results) if due[i]}, time.perf_counter() - began

    def drop(self, keys: Collection[str]) -> None:
        """On a GPU the stack keeps its shape, because the choice of kernels follows it."""
        for lane in self._lanes:
            if lane.run.key in keys:
                lane.close()
        if keys and not self._keeps_size:
            kept = [index for index, lane in enumerate(self._lanes) if lane.active]
            self._lanes = [self._lanes[index] for index in kept]
            self.state = {name: tensor[kept] for name, tensor in self.state.items()}
            self._tally = EpisodeTally(self._tally.returns[kept], self._tally.lengths[kept])

    def actors(self) -> list[dict[str, Any]]:
        return [self._claim.facts("main")]

    def computed_in(self) -> dict[str, Any]:
        seen = {
            "learner_dtype": self.parts.learner.descent.computed_in,
            "inference_dtype": self.parts.sampler.computed_in,
        }
        dtypes = {name: dtype_name(dtype) for name, dtype in seen.items() if dtype}
        mode = self.parts.mode
        where = {"device": str(self._device), "stack_size": self._first_size}
        return where | dtypes | {"compiled": mode.name, "compiler": mode.compiler}

    def close(self) -> None:
        self.drop({lane.run.key for lane in self._lanes})
        self.state, self._replayed = {}, None
        self.parts.sampler.close()
