"""IMPALA (Espeholt et al. 2018), with RLlib's names and defaults."""

from collections.abc import Iterator

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.actor_critic import ActorCriticParams, MinibatchParams
from packtune.hyperparameters.groups.masks import MaskParams
from packtune.hyperparameters.parameter import Refusal


class IMPALAParams(ActorCriticParams, MinibatchParams, MaskParams):
    algorithm = "IMPALA"
    asynchronous = True
    supports_masks = False

    lr = 5e-4
    vf_loss_coeff = 0.5
    entropy_coeff = 0.01
    grad_clip = 40.0
    train_batch_size = 500
    minibatch_size = None
    num_epochs = 1
    rollout_fragment_length = 50
    vf_share_layers = True

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        fragment = self.rollout_fragment_length
        if not fragment or (self.minibatch_size or 0) % fragment:
            yield Refusal(
                ("minibatch_size", "rollout_fragment_length"),
                f"{self.algorithm} needs a rollout_fragment_length that divides minibatch_size",
            )
