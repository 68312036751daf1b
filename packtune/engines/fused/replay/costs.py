"""The seconds that hindsight replay adds to a stack's training on a CPU. It imports no torch."""

from packtune.hyperparameters.env_facts import EnvFacts, Goals
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.search_spaces.configs import Rates

_ROUND, _ROUND_OF_A_RUN = 20e-6, 4e-6
# A step's part of relabelling a short episode, and a guess of one call of the env's for one goal.
_STEP, _CALL = 5e-6, 5e-6


def with_hindsight(rates: Rates, params: StackableParams, env: EnvFacts) -> Rates:
    if not (isinstance(params, ReplayParams) and params.her):
        return rates
    is_vectorised = "compute_reward" in (env.goals or Goals()).vectorised
    a_step = _STEP + (0 if is_vectorised else (params.n_sampled_goal + 2) * _CALL)
    steps, (shared, each) = params.train_frequency * params.num_envs_per_env_runner, rates.round
    return rates._replace(round=(shared + _ROUND, each + _ROUND_OF_A_RUN + steps * a_step))
