"""The policy file format: safetensors, with JSON metadata from which to rebuild the network."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from packtune.errors import BadInput
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.values import CNNS
from packtune.secret_values import Mask
from packtune.store.files.checksums import MISMATCH, Damaged, checksum
from packtune.store.files.layout import policy_name
from packtune.store.files.storage import Location, Storage

EXPORTED_POLICY = "policy.safetensors"
# One entry holds all, because safetensors writes several in a random order.
_METADATA_KEY = "packtune"


@dataclass(frozen=True)
class StoredPolicy:
    """A trained policy's weights, with the engine, algorithm and parameters that produced them.

    `fingerprint` is that of its run when it was saved. A file of format 1 or 2 has none.
    """

    engine: str
    algorithm: str
    params: dict[str, Any]
    weights: dict[str, np.ndarray]
    fingerprint: str | None = None

    @property
    def own_model(self) -> str | None:
        """The reference to the user's own model, if any. That is code, so it needs consent."""
        model = self.params.get("model", "mlp")
        return None if model in ("mlp", *CNNS) else str(model)

    def masked(self) -> "StoredPolicy":
        """This policy with secrets masked in its parameters. Format 4 and earlier stored them."""
        return replace(self, params=Mask(Mask.of(self.params).typed).data(self.params))

    def encoded(self) -> bytes:
        about = {name: each for name, each in vars(self).items() if name != "weights"}
        about["checksums"] = _checksums(about, self.weights)
        return safetensors.numpy.save(self.weights, {_METADATA_KEY: json.dumps(about)})

    @staticmethod
    def decoded(content: bytes, name: str = EXPORTED_POLICY) -> "StoredPolicy":
        """Decode and verify the file `name`. Raises Damaged."""
        try:
            weights = safetensors.numpy.load(content)
            # safetensors gives the metadata only of a file on a disk.
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            about = dict(json.loads(header["__metadata__"][_METADATA_KEY]))
            listed, found = about.pop("checksums", None), _checksums(about, weights)
            stored, policy = dict(listed or found), StoredPolicy(**about, weights=weights)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
            raise Damaged(name, "it is not a whole policy file of packtune") from None
        if not isinstance(policy.params, dict) or str(policy.algorithm) not in ALGORITHMS:
            raise Damaged(name, "it is not the policy of an algorithm that packtune has")
        if missing := stored.keys() - found.keys():
            raise Damaged(name, f"the weight '{min(missing)}' is missing")
        if unexpected := found.keys() - stored.keys():
            raise Damaged(name, f"the weight '{min(unexpected)}' is unexpected")
        if stored != found:
            raise Damaged(name, MISMATCH)
        return policy


def _checksums(about: dict[str, Any], weights: dict[str, np.ndarray]) -> dict[str, str]:
    """A checksum for each weight by its name, and one for the metadata under the empty name."""
    return {"": checksum(json.dumps(about).encode())} | {
        name: checksum(f"{each.dtype} {each.shape}".encode(), each.tobytes())
        for name, each in weights.items()
    }


def read_policy(storage: Storage, key: str, fingerprint: str | None) -> StoredPolicy | None:
    """The policy of a finished run with this fingerprint, if it has one. Raises Damaged."""
    name = policy_name(key)
    content = storage.read(name)
    if content is None:
        return None
    policy = StoredPolicy.decoded(content, name)
    if policy.fingerprint and fingerprint and policy.fingerprint != fingerprint:
        raise Damaged(name, "it is not the one with which its run ended")
    return policy


def read_exported_policy(folder: Location) -> StoredPolicy:
    """Read the policy in a folder that `packtune export` wrote."""
    content = Storage(folder).read(EXPORTED_POLICY)
    if content is None:
        raise BadInput(f"{folder} holds no {EXPORTED_POLICY}")
    return StoredPolicy.decoded(content, f"{folder}/{EXPORTED_POLICY}")
