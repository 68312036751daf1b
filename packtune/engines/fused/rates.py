"""The seconds that the fused engine's own code takes on a CPU, fitted to timed iterations.

This foresees, without torch, which back end and sampler a config gets where there is a compiler.
A user's module is taken to be one that the C kernel can compute.
"""

from packtune.engines.fused.replay.costs import with_hindsight
from packtune.hyperparameters.algorithms.ppg import PPGParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.hyperparameters.groups.off_policy import ReplayParams, TwinCriticParams
from packtune.hyperparameters.groups.recurrent import RecurrentParams
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.subclassing import own_losses
from packtune.search_spaces.configs import Rates

_KERNEL_STEP, _TORCH_STEP = 7e-6, 260e-6
_KERNEL_ROUND, _TORCH_ROUND = (120e-6, 17e-6), (720e-6, 17e-6)
_TORCH_UPDATE, _TWIN_UPDATE, _LSTM_UPDATE_A_STEP = 1.6e-3, 2.7e-3, 0.4e-3
_USERS_LOSS = 1.5e-3
# With several agents: a step's bookkeeping, one group's acting in it, and each agent's part.
_AGENTS_STEP, _GROUP_STEP, _AGENT_SAMPLE = 200e-6, 500e-6, 3e-6
_LOCKSTEP_SAMPLE = 0.8e-6
_IMPORTS, _TORCH_COMPILING = 3.5, 20.0


def suits_c_kernel(params: StackableParams, env: EnvFacts) -> bool:
    """Whether the C kernel takes this net. Of a user's module it must still trace the layers."""
    is_small = params.model not in ("nature_cnn", "impala_cnn") and not env.has_frames
    is_plain = (params.is_all_mlp or is_small) and not _lstm_steps(params)
    return is_plain and params.precision in ("fp32", "bf16-mixed") and params.compile == "auto"


def learns_in_kernel(params: StackableParams, env: EnvFacts) -> bool:
    return suits_c_kernel(params, env) and not isinstance(params, PPGParams)


def acts_in_kernel(params: StackableParams, env: EnvFacts) -> bool:
    if isinstance(params, ReplayParams) and (params.n_step > 1 or params.terminal_on_life_loss):
        return False
    is_plain = params.inference_precision == "fp32" and not env.is_torch
    return is_plain and learns_in_kernel(params, env)


def fused_rates(params: StackableParams, env: EnvFacts) -> Rates:
    if not (env.agents and isinstance(params, AgentParams)):
        return with_hindsight(_of_one_policy(params, env), params, env)
    groups = params.groups(env)
    rates = _of_one_policy(groups[0].params, groups[0].facts)
    acting = len(groups) * _GROUP_STEP * (2 if _lstm_steps(params) else 1)
    greedy_step = step = _AGENTS_STEP + acting
    if game := params.self_play:
        # The scoring games take as many steps, and an opponent from the pool acts on its own.
        step += greedy_step + (acting if game.pool else 0)
    shared, each = rates.iteration
    an_agent = _LOCKSTEP_SAMPLE if params.plays_in_lockstep(env) else _AGENT_SAMPLE
    return rates._replace(
        iteration=(len(groups) * shared, len(groups) * each),
        step=step,
        greedy_step=greedy_step,
        sample=len(env.agents) * an_agent,
    )


def _of_one_policy(params: StackableParams, env: EnvFacts) -> Rates:
    in_kernel, lstm_steps = acts_in_kernel(params, env), _lstm_steps(params)
    torch_step = _TORCH_STEP * (2 if lstm_steps else 1)
    rates = Rates(
        start=_IMPORTS + env.start_seconds + (_TORCH_COMPILING if params.compile == "torch" else 0),
        iteration=(2.8e-3, 0.4e-3),
        round=_KERNEL_ROUND if in_kernel else _TORCH_ROUND,
        step=_KERNEL_STEP if in_kernel else torch_step,
        greedy_step=torch_step,
        sample=0,
    )
    if learns_in_kernel(params, env):
        in_torch = _USERS_LOSS if own_losses(type(params)) else 0
        return rates._replace(update=in_torch, weight=2.6e-9, activation=0)
    update = _TWIN_UPDATE if isinstance(params, TwinCriticParams) else _TORCH_UPDATE
    return rates._replace(update=update + lstm_steps * _LSTM_UPDATE_A_STEP)


def _lstm_steps(params: StackableParams) -> int:
    return params.sequence_length if isinstance(params, RecurrentParams) and params.use_lstm else 0
