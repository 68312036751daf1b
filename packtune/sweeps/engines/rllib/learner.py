"""What packtune adds to each of RLlib's learners."""

from functools import cache
from typing import Any

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from packtune.sweeps.devices import DTYPES, claim
from packtune.sweeps.engines.rllib.precision import DtypeWitness, MixedPrecision
from packtune.sweeps.engines.rllib.setup import LEARNER, RunSetup


class LearnerAdditions(TorchLearner):
    """RLlib's own scaler clips before it unscales and hides overflows, so it is not used."""

    def build(self) -> None:
        setup = RunSetup.of(self.config)
        params, site = setup.run.config.params, setup.site
        remote = params["num_learners"] > 0
        share = 0 if remote and site.simulated else site.share
        self._claim = claim(share, site.simulated, params["precision"])
        self._finite: torch.Tensor | bool = True
        self._mixed: MixedPrecision | None = None
        self._overflowed = False
        super().build()
        self._claim.confirm(next(iter(self._params.values())))
        module = self.module["default_policy"]
        if DTYPES[params["precision"]] != torch.float32:
            self._mixed = MixedPrecision(module, DTYPES[params["precision"]])
        self._witness = DtypeWitness(module)
        if remote:
            setup.seed_process(LEARNER, getattr(self, "_learner_index", 0))

    def compute_losses(self, **kwargs: Any) -> Any:
        losses = super().compute_losses(**kwargs)
        for loss in losses.values():
            self._finite = self._finite & loss.detach().isfinite().all()
        return losses

    def postprocess_gradients(self, gradients_dict: Any) -> Any:
        if self._mixed and self._mixed.scaled:
            self._overflowed = not self._mixed.unscale(self._params, gradients_dict)
        return gradients_dict if self._overflowed else super().postprocess_gradients(gradients_dict)

    def apply_gradients(self, gradients_dict: Any) -> None:
        if not self._overflowed:
            super().apply_gradients(gradients_dict)

    def report(self) -> dict[str, Any]:
        scaled = self._mixed and self._mixed.scaled
        return {
            "finite": bool(self._finite),
            "dtype": self._witness.seen,
            "actor": self._claim.facts("learner"),
            "statistics": {"loss_scale": self._mixed.scale} if self._mixed and scaled else {},
        }

    def unsaved_state(self) -> dict[str, Any]:
        """What RLlib's own checkpoints leave out."""
        coefficients = getattr(self, "curr_kl_coeffs_per_module", {})
        return {
            "kl_coeffs": {name: float(value) for name, value in coefficients.items()},
            "scale": self._mixed and (self._mixed.scale, self._mixed.streak),
        }

    def restore_unsaved(self, state: dict[str, Any]) -> None:
        for name, value in state["kl_coeffs"].items():
            self.curr_kl_coeffs_per_module[name].data.fill_(value)
        if self._mixed:
            self._mixed.scale, self._mixed.streak = state["scale"]


@cache
def learner_class(base: type) -> type:
    return type(base.__name__, (LearnerAdditions, base), {})
