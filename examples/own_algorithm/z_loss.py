"""PPO with the z-loss of PaLM (Chowdhery et al. 2022), which keeps the logits from drifting."""

import packtune


class ZLossPPO(packtune.PPO):
    z_coeff: float = packtune.number(0.0, "The weight of the squared log of the softmax's sum.")

    def extra_loss(self, batch):
        return self.z_coeff * batch.logits.logsumexp(dim=1).square().mean()
