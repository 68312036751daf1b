"""Tries a user's torch modules, and says why one would fail or silently train as something else."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from packtune.engines.encoders import Encoder, UserCode, keywords_of, plain_tensors
from packtune.engines.half_inputs import call_in
from packtune.engines.precision import DTYPES
from packtune.engines.seeding import seeded
from packtune.errors import BadInput, describe_error, suggestion
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.parameter import MODEL_PREFIX

_SAMPLES, _TOLERANCE = 4, 1e-4


def model_faults(
    params: StackableParams, env: EnvFacts, code: UserCode, precisions: Iterable[str]
) -> Iterator[tuple[str, str]]:
    """Build a config's own modules for this env. Yield each parameter at fault, with its error.

    `precisions` are those to which the engine converts the weights.
    """
    taken: set[str] = set()
    faults, halves = [], sorted(each for each in precisions if DTYPES[each] != torch.float32)
    for name, reference in params.own_modules.items():
        try:
            names = keywords_of(code.load(reference))
            taken.update(params.model_config if names is None else names)
            build = functools.partial(Encoder, params, params.as_seen(env), code, reference)
            with torch.inference_mode(False), torch.enable_grad():
                _try_out(build, env, halves)
        except BadInput as error:
            faults.append((name, f"{reference}: {error}"))
        except Exception as error:
            shape = env.image or env.shape
            fault = f"{reference}, given the shape {shape}, raised {describe_error(error)}"
            faults.append((name, fault))
    modules = " or ".join(params.own_modules.values())
    for key in (key for key in params.model_config if modules and key not in taken):
        if taken or not faults:
            hint = suggestion(key, taken) if taken else "add it after the shape"
            yield MODEL_PREFIX + key, f"'{key}' is no keyword of {modules}; {hint}"
    yield from faults


def _try_out(build: Callable[[], Encoder], env: EnvFacts, halves: Iterable[str]) -> None:
    """Raise BadInput unless the module is a function of its weights and its input alone."""
    with seeded(0):
        encoder, seen = build(), torch.rand(_SAMPLES, env.observation_size).round()
    if any(map(_has_spectral_norm, encoder.modules())):
        raise BadInput(
            "its spectral_norm keeps its estimate in buffers, but buffers are constants, so the "
            "weights would not be normalised; use weight_norm or LayerNorm"
        )
    # The first call is in the constructor's modes, in which a frozen part may be in eval mode.
    in_training, draws_in_training = _called(encoder, seen)
    features, draws = _called(encoder.eval(), seen)
    repeats = _are_close(features, _called(encoder, seen)[0])
    if draws != draws_in_training or (repeats and not _are_close(features, in_training)):
        raise BadInput(
            "it acts differently in train() and in eval(), as code under `self.training` does, but "
            "the learner must see the policy that acted; remove that code"
        )
    if repeats:
        _require_same_constants(build, encoder, seen, features)
    for precision in halves:
        _require_precision(encoder, seen, precision)


def _has_spectral_norm(layer: nn.Module) -> bool:
    """Torch has it as a hook and as a parametrization."""
    parts = (layer, *layer._forward_pre_hooks.values())
    return any(
        type(each).__module__.startswith("torch.") and "SpectralNorm" in type(each).__name__
        for each in parts
    )


def _called(encoder: Encoder, seen: Tensor) -> tuple[Tensor, tuple[float, ...]]:
    """Go forwards and back as training does. Returns the features, and the next random numbers."""
    before = {name: each.clone() for name, each in encoder.net.named_buffers()}
    with seeded(0):
        features = functional_call(encoder, encoder.filters(), (seen.clone(),))
        draws = torch.rand(()).item(), np.random.random(), random.random()
    for name, each in encoder.net.named_buffers():
        if name in before and not torch.equal(each.nan_to_num(), before[name].nan_to_num()):
            raise BadInput(
                f"each call changes its buffer '{name}', but buffers are constants, which runs "
                "share and checkpoints leave out; for running statistics use normalize_observations"
            )
    learnt = [each for each in encoder.parameters() if each.requires_grad]
    if learnt and features.requires_grad:
        torch.autograd.grad(features.sum(), learnt, retain_graph=True, allow_unused=True)
    return features.detach(), draws


def _are_close(first: Tensor, second: Tensor) -> bool:
    first, second = (each.nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).norm() <= _TOLERANCE * first.norm())


def _tensors(encoder: Encoder) -> dict[str, Tensor]:
    return dict(encoder.named_parameters()) | dict(encoder.named_buffers()) | encoder.filters()


def _require_same_constants(
    build: Callable[[], Encoder], encoder: Encoder, seen: Tensor, features: Tensor
) -> None:
    """A stored policy holds parameters and buffers. The constructor must give the rest again."""
    with seeded(0):
        again = build().eval()
    with seeded(0):
        found = functional_call(again, _tensors(encoder), (seen.clone(),))
    if not _are_close(features, found.detach()):
        raise BadInput(
            "with the same seed and weights it gave other results when it was built again, so a "
            "stored policy would be wrong; draw from torch's, numpy's or Python's global generator"
        )


def _require_precision(encoder: Encoder, seen: Tensor, precision: str) -> None:
    """Parameters and buffers are converted, and a plain attribute keeps its dtype."""
    try:
        with seeded(0):
            found = call_in(DTYPES[precision], encoder, seen, _tensors(encoder))
    except NotImplementedError:
        return  # A GPU may have the operator that the CPU lacks.
    except RuntimeError as error:
        fault = f"raised {describe_error(error)}"
    else:
        if found.dtype == DTYPES[precision]:
            return
        fault = f"returned {found.dtype}"
    remedy = "Its weights have that precision, so write .to(weight.dtype) in place of .float()"
    if names := [f"'{n}'" for _, n, each in plain_tensors(encoder) if each.is_floating_point()]:
        listed = ", ".join(dict.fromkeys(names))
        remedy = f"A plain attribute keeps its dtype, so use register_buffer for {listed}"
    raise BadInput(f"in {precision} it {fault}. {remedy}")
