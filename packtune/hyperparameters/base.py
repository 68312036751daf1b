"""The base class of every algorithm: the parameters and rules that they all share."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from packtune.hyperparameters.directions import ON_POLICY, Directions
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.footprint import HostBuffer, NetSize, mlp_size
from packtune.hyperparameters.parameter import (
    PASSED_PREFIXES,
    Condition,
    Params,
    Refusal,
    equals,
    number,
    reservation,
    shape,
)
from packtune.hyperparameters.trainer_kind import TrainerKind
from packtune.hyperparameters.values import (
    Count,
    Limit,
    OptionalCount,
    Positive,
    Precision,
    Share,
    ShareOrAuto,
    Size,
    SmallCount,
    UnitInterval,
    Whole,
    Widths,
)

IS_MLP = equals("model", "mlp")
IS_EVALUATED = Condition("evaluation_interval is set", lambda p: p.evaluation_interval is not None)
_HAS_RUNNERS = Condition("there are remote env runners", lambda p: p.remote_runners > 0)
_Actors = Annotated[Whole, Field(le=4096)]
Cpus = Annotated[Positive, Field(ge=0.01)]
_SMALLEST_SHARE = 0.0001


class AlgorithmParams(Params):
    """Base class that declares an algorithm's parameters. An instance is one config's values.

    A subclass sets `algorithm`, adds its parameters, and extends `refusals` and the memory
    estimates. A parameter's condition may read only parameters that are declared before it.
    """

    algorithm: ClassVar[str]
    """The algorithm's name in a spec."""
    trainer_kind: ClassVar[TrainerKind] = TrainerKind()
    asynchronous: ClassVar[bool] = False
    """Whether sampling and learning overlap, so that timing makes its runs unrepeatable."""
    missing_parameter_hints: ClassVar[Mapping[str, str]] = {}
    """The error message for each parameter that users expect it to have, and that it lacks."""
    memory_parameters: ClassVar[tuple[str, ...]] = ("train_batch_size", "num_env_runners")
    """The parameters that an out-of-memory message advises lowering, the most effective first."""
    policy_parameters: ClassVar[tuple[str, ...]] = (
        *("model", "fcnet_hiddens", "fcnet_activation", "cnn_channels", "cnn_hidden", "dueling"),
        *("use_lstm", "lstm_cell_size", "vf_share_layers", "free_log_std", "scale_actions"),
        *("normalize_observations", "action_mask", "layer_norm", "agents", "central_value"),
    )
    """The parameters that trained weights depend on, and which `start_from` therefore inherits."""
    starting_parameters: ClassVar[tuple[str, ...]] = ("log_std_init", "kl_coeff", "initial_alpha")
    """The parameters that only set a run's initial state, so that PBT cannot mutate them."""
    exploration_parameters: ClassVar[tuple[str, ...]] = (
        *("initial_epsilon", "final_epsilon", "epsilon_steps", "epsilon", "exploration_noise"),
        *("entropy_coeff", "final_entropy_coeff", "entropy_schedule", "log_std_init"),
        *("initial_alpha", "tune_alpha", "target_entropy"),
    )
    """The parameters that set the exploration noise, which lowers the returns in training."""
    directions: ClassVar[Directions] = ON_POLICY
    """The parameters that act alike, which a search moves together."""
    weight_copies: ClassVar[int] = 8
    """Weights, gradients, optimiser state and temporaries, as a multiple of the weights."""

    # Fixed, for the algorithms that do not declare these as parameters.
    model: str = "mlp"
    critic: str | None = None
    num_env_processes: int = 0
    num_cpus_per_env_process: float = 1.0
    num_epochs: int = 1
    evaluation_video: bool = False

    gamma: UnitInterval = number(0.99, "The discount.")
    grad_clip: Limit = number(None, "The largest global norm of a gradient; `null` for no limit.")
    train_batch_size: Count = shape(4000, "The samples of one training step, over all learners.")
    fcnet_hiddens: Widths = shape([256, 256], "The widths of the MLP's hidden layers.", IS_MLP)
    fcnet_activation: Literal["tanh", "relu", "silu"] = shape(
        "tanh", "The MLP's activation.", IS_MLP
    )
    precision: Precision = shape("fp32", "The learner's [precision](../guides/gpus.md#precision).")
    inference_precision: Literal["fp32", "bf16", "fp16"] = shape(
        "fp32", "The [precision](../guides/gpus.md#precision) in which the policy acts."
    )

    num_env_runners: _Actors = shape(0, "Remote actors that sample; with 0 the trial itself does.")
    num_envs_per_env_runner: Annotated[Count, Field(le=2**20)] = shape(
        1, "Envs that are stepped together. 16 or more is several times faster than 1."
    )
    rollout_fragment_length: OptionalCount = shape(
        None, "The steps that each env takes in one sampling call; `null` lets RLlib choose."
    )
    num_learners: _Actors = shape(0, "Remote actors that learn; with 0 the trial itself does.")

    evaluation_interval: OptionalCount = shape(
        None, "Iterations between greedy evaluations, which are stored as `evaluation_score`."
    )
    evaluation_duration: SmallCount = shape(10, "The episodes of an evaluation.", IS_EVALUATED)
    evaluation_num_env_runners: _Actors = shape(0, "Remote actors that evaluate.", IS_EVALUATED)

    num_gpus: ShareOrAuto = reservation("auto", "Each learner's GPU [share](../guides/gpus.md).")
    gpu_memory: Size | None = reservation(None, "The same as an amount of memory, such as `4GiB`.")
    num_gpus_per_env_runner: Share = reservation(0.0, "Each remote runner's share.", _HAS_RUNNERS)
    num_cpus_for_main_process: Cpus = reservation(1.0, "The trial's own CPUs; may be a fraction.")
    num_cpus_per_env_runner: Cpus = reservation(1.0, "Each remote runner's CPUs.", _HAS_RUNNERS)
    num_env_threads: SmallCount = reservation(1, "The threads of an Atari or envpool env.")

    @classmethod
    def entries_among(cls, entries: Collection[str]) -> dict[str, str]:
        """Pick the entries of a spec's `params` that apply to it, by the parameter that each sets.

        An entry such as `DQN.lr` applies to that algorithm alone, and there overrides `lr`.
        """
        own = f"{cls.algorithm}."
        shared = {n: n for n in entries if n in cls.declared or n.startswith(PASSED_PREFIXES)}
        return shared | {n.removeprefix(own): n for n in entries if n.startswith(own)}

    @classmethod
    def defaults_for_env(cls, env: EnvFacts) -> dict[str, Any]:
        """The defaults that depend on the env, such as a CNN for images."""
        return {}

    @classmethod
    def defaults_beside(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other parameters, such as the sizes of the chosen CNN."""
        return {}

    @property
    def own_modules(self) -> dict[str, str]:
        """The reference to each torch module of the user's, by the parameter that names it."""
        named = {"model": self.model, "critic": self.critic}
        return {name: each for name, each in named.items() if each and ":" in each}

    @property
    def is_all_mlp(self) -> bool:
        """Whether every net is the built-in MLP, and none is a torch module."""
        return self.model == "mlp" and not self.critic

    def with_step_budget(self, steps: int | None) -> Self:
        """A copy in which any parameter that defaults to the spec's `stop.steps` has that value."""
        return self

    def for_measuring(self) -> Self:
        """A copy for probing speed and memory: it skips any warm-up phase that would cost less."""
        return self

    @property
    def variant(self) -> str:
        """The key of its implementation in an engine's registry, such as 'recurrent PPO'."""
        return self.algorithm

    @property
    def remote_runners(self) -> int:
        return self.num_env_runners + self.evaluation_num_env_runners

    @property
    def fixed_share(self) -> float | None:
        """The GPU share that the spec asks for, or None where packtune is to size it."""
        return None if isinstance(self.num_gpus, str) else self.num_gpus

    @property
    def learner_precisions(self) -> dict[str, str]:
        """Each precision in which the learner computes, by the name of its parameter."""
        return {"precision": self.precision}

    @property
    def rollout_length(self) -> int:
        """The steps that each env takes in one iteration."""
        return math.ceil(self.train_batch_size / self.num_envs_per_env_runner)

    @property
    def rounds(self) -> int:
        """How often sampling and learning take turns in an iteration."""
        return 1

    @property
    def round_length(self) -> int:
        """The steps that each env takes before the next turn of learning."""
        return self.rollout_length // self.rounds

    @property
    def batch_rows(self) -> int:
        """The env steps of one iteration, over all of a run's envs."""
        return self.rollout_length * self.num_envs_per_env_runner

    @property
    def minibatch_rows(self) -> int:
        """The samples behind one step of the optimiser."""
        return self.batch_rows

    @property
    def updates(self) -> float:
        """The steps of the optimiser in one iteration."""
        return self.num_epochs * self.batch_rows / self.minibatch_rows

    @property
    def passes(self) -> float:
        """The work of an iteration's learning, in forward passes of one sample through `net_size`.

        A backward pass counts as two.
        """
        return 3 * self.updates * self.minibatch_rows

    @property
    def warm_up(self) -> int:
        """The steps that a run takes before it begins to learn."""
        return 0

    @property
    def largest_pass(self) -> int:
        """The most samples that go through the nets at once in an update."""
        return self.minibatch_rows

    @property
    def scoring_envs(self) -> int:
        """The envs that a run steps beside those that it learns from, to measure its score."""
        return 0

    def policies(self, env: EnvFacts) -> list[tuple[Self, EnvFacts]]:
        """The parameters and facts of each policy that a run trains, as a single agent's."""
        return [(self, env)]

    def net_size(self, env: EnvFacts) -> NetSize:
        return mlp_size(self.fcnet_hiddens, env)

    def as_seen(self, env: EnvFacts) -> EnvFacts:
        """The env's facts after this config's preprocessing, such as normalised observations."""
        return env

    def keeps_uint8(self, env: EnvFacts) -> bool:
        return self.as_seen(env).keeps_uint8(self.model)

    def observation_bytes(self, env: EnvFacts) -> int:
        return env.observation_size * (1 if self.keeps_uint8(env) else 4)

    def tensor_bytes(self, env: EnvFacts) -> int:
        """Estimate the bytes of one run's tensors, on whichever device trains it."""
        net, batch = self.net_size(env), self.train_batch_size
        floats = self.weight_copies * net.weights + self.largest_pass * net.activations
        floats += batch * 2 * max(self.fcnet_hiddens)
        row = self.observation_bytes(env) + 4 * (3 * env.action_size + 8 + 2 * self.num_epochs)
        return 4 * floats + 3 * batch * row

    def host_buffer(self, env: EnvFacts) -> HostBuffer:
        return HostBuffer()

    def saved_buffer(self, env: EnvFacts, steps: int | None) -> HostBuffer:
        """The largest sample buffer that a checkpoint holds, for a run of this many steps."""
        return self.host_buffer(env)

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        """Yield each rule that these values break on this env, whichever engine would train them.

        `env` is None where the env could not be built; the rules that need it are then left out.
        """
        if env and env.mistake:
            yield Refusal(("env",), env.mistake)
        yield from self._share_refusals()
        if env and self.num_env_threads > 1 and not env.threaded:
            yield Refusal(
                ("num_env_threads",),
                "only Atari and envpool envs step on several threads; for others, set "
                "num_env_processes",
            )
        if env and env.needs_gpu:
            yield from self._gpu_env_refusals()

    def _share_refusals(self) -> Iterator[Refusal]:
        if self.gpu_memory and self.fixed_share is not None:
            yield Refusal(("gpu_memory", "num_gpus"), "give num_gpus or gpu_memory, not both")
        learner_share = self.fixed_share or 0
        shares = {
            "num_gpus": learner_share,
            "num_gpus_per_env_runner": self.num_gpus_per_env_runner,
        }
        for name, share in shares.items():
            if 0 < share < _SMALLEST_SHARE:
                yield Refusal(
                    (name,), f"{name} {share:g} is below {_SMALLEST_SHARE}, Ray's smallest share"
                )
            elif share > 1 and share % 1:
                yield Refusal(
                    (name,),
                    f"{name} {share:g} is {math.floor(share)} + {share % 1:.4g} cards; Ray grants "
                    "a fraction of one card or whole cards, never both",
                )
        if self.num_learners > 1 and (self.gpu_memory or 0 < learner_share < 1):
            yield Refusal(
                ("num_gpus", "gpu_memory", "num_learners"),
                f"{self.num_learners} learners x {self.gpu_memory or learner_share} would share a "
                "card, which NCCL forbids; give each learner a whole card",
            )

    def _gpu_env_refusals(self) -> Iterator[Refusal]:
        evaluates_locally = self.evaluation_interval and not self.evaluation_num_env_runners
        steps_locally = not self.num_env_runners or evaluates_locally
        if self.remote_runners and not self.num_gpus_per_env_runner:
            yield Refusal(
                ("num_gpus_per_env_runner", "num_env_runners"),
                "the env needs a GPU, and its runners hold none: set num_gpus_per_env_runner "
                "above 0",
            )
        if steps_locally and (self.num_gpus == 0 or self.num_learners):
            yield Refusal(
                ("num_gpus", "num_learners"),
                "the env needs a GPU, and the main process that steps it holds none: set num_gpus "
                "above 0 with num_learners 0, or use remote runners with num_gpus_per_env_runner",
            )
