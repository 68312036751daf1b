"""The policy file format: safetensors, with JSON metadata from which to rebuild the network."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from packtune.errors import BadInput
from packtune.store.storage import Location, Storage

EXPORTED_POLICY = "policy.safetensors"
_METADATA_KEY = "packtune"


@dataclass(frozen=True)
class StoredPolicy:
    """A trained policy's weights, with the engine, algorithm and parameters that produced them."""

    engine: str
    algorithm: str
    params: dict[str, Any]
    weights: dict[str, np.ndarray]

    def encoded(self) -> bytes:
        about = {"engine": self.engine, "algorithm": self.algorithm, "params": self.params}
        return safetensors.numpy.save(self.weights, {_METADATA_KEY: json.dumps(about)})

    @staticmethod
    def decoded(content: bytes) -> "StoredPolicy":
        # safetensors gives the metadata only of a file on a disk.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        about = json.loads(header["__metadata__"][_METADATA_KEY])
        return StoredPolicy(**about, weights=safetensors.numpy.load(content))


def policy_name(key: str) -> str:
    return f"policies/{key}.safetensors"


def read_exported_policy(folder: Location) -> StoredPolicy:
    """Read the policy in a folder that `packtune export` wrote."""
    content = Storage(folder).read(EXPORTED_POLICY)
    if content is None:
        raise BadInput(f"{folder} holds no {EXPORTED_POLICY}")
    return StoredPolicy.decoded(content)
