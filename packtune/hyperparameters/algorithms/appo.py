"""Asynchronous PPO: IMPALA with a clipped loss and a target net, with RLlib's defaults."""

from packtune.hyperparameters.algorithms.impala import IMPALAParams
from packtune.hyperparameters.groups.actor_critic import CLIP_PARAM_DOC, KlPenaltyParams
from packtune.hyperparameters.groups.off_policy import TargetNetworkParams
from packtune.hyperparameters.parameter import number
from packtune.hyperparameters.values import Positive


class APPOParams(TargetNetworkParams, KlPenaltyParams, IMPALAParams):
    algorithm = "APPO"

    use_kl_loss = False
    kl_coeff = 1.0
    target_network_update_freq = 2
    vf_share_layers = False

    clip_param: Positive = number(0.4, CLIP_PARAM_DOC)
