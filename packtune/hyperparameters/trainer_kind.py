"""Describes what packtune can know and do for each kind of trainer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainerKind:
    """The facts in which built-in algorithms, scripts, functions and RLlib configs differ.

    Shared code asks `spec.trainer_kind` for the one fact that it depends on. The defaults are
    those of the built-in algorithms, and own_trainers.py has the others.
    """

    declares_parameters: bool = True
    """Whether `params` takes only declared names. If not, any name goes on to the user's code."""
    nests_parameters: bool = False
    """Whether the trainer reads a dotted name such as `optimizer.lr` as a nested setting."""
    builds_envs: bool = True
    """Whether packtune builds the envs, and so can try them. If not, `env` is only a name."""
    has_policy: bool = True
    """Whether packtune holds the policy, and so can save, evaluate and export it."""
    knows_workload: bool = True
    """Whether a config's values tell how many steps an iteration has, and how much work each."""
    hashes_weights: bool = True
    """Whether a run's fingerprint covers its weights, and not only its scores."""
    may_ignore_seed: bool = False
    """Whether the runs of different seeds may be copies of each other."""
    adds_metrics: bool = False
    """Whether its runs may report metrics that the spec does not list."""
    window: int | None = None
    """The default of `stop.window`: 1 where each reported score is a mean already."""
