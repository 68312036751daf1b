"""The manifest, sweep.json: what a sweep is, which runs it has, and each of its launches."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.spec import LATEST_DEFAULTS, FirstGuess, Spec
from packtune.store.files.checksums import Damaged, build, check_seal, parse_json
from packtune.store.files.layout import MANIFEST
from packtune.store.files.ownership import FolderKey
from packtune.store.files.storage import Storage
from packtune.store.migrations import FIRST_WITH_CHECKSUMS, FORMAT_VERSION, upgraded_manifest
from packtune.store.stored_secrets import Originals, without_secrets


class NotAManifest(Damaged):
    """The file is valid JSON of another kind, so it may be one of the user's own."""


@dataclass
class Manifest:
    """The content of sweep.json.

    `routing` is the version of the rule by which `engine: auto` chooses; see engines/routing.py.
    `defaults` is the version of the other rules that fill in the spec.
    `complete` is false from the start of a launch until it has done all that its spec asks.
    `sweep_id` is repeated in the sweep's other files. `runs` gives, by key, the fingerprint of each
    run that had a record when this was written. Both are None in a manifest of format 1 or 2.
    `extensions` has the `steps` and `configs` of each `packtune extend`.

    `spec` never holds a typed secret. Those that it was made with are in `originals`, which is
    stored only in encrypted form, as `secrets`. `signature` shows whose launch wrote the spec.
    """

    spec: dict[str, Any]
    spec_folder: str
    planned_runs: int
    routing: int
    complete: bool = False
    launches: list[dict[str, Any]] = field(default_factory=list)
    sweep_id: str | None = None
    runs: dict[str, str | None] | None = None
    extensions: list[dict[str, Any]] = field(default_factory=list)
    defaults: int = LATEST_DEFAULTS
    format: int = FORMAT_VERSION
    salt: str | None = None
    signature: str | None = None
    secrets: str | None = None
    evaluation_id: str | None = None
    """The spec's `evaluation_id` before masking, where its final evaluation holds a secret."""
    first_guess: dict[str, Any] | None = None
    """The search's `FirstGuess`, if it has one."""
    algorithms: dict[str, Any] = field(default_factory=dict)
    """The `Declaration` of each algorithm of the user's, so that reading needs none of its code."""
    originals: Originals = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        typed = self.spec
        self.spec, originals = without_secrets(typed)
        self.originals = self.originals | originals
        if originals and typed.get("final_evaluation") != self.spec.get("final_evaluation"):
            spec = load_spec(typed, declarations=self.algorithms)
            self.evaluation_id = spec.under_defaults(self.defaults).evaluation_id

    def read_spec(self) -> Spec:
        """Validate the stored spec and return it as a `Spec`, with its typed secrets masked."""
        spec = load_spec(self.spec, declarations=self.algorithms).under_defaults(self.defaults)
        guess = FirstGuess(**self.first_guess) if self.first_guess else None
        return replace(spec, typed_evaluation_id=self.evaluation_id, first_guess=guess)

    def sign(self, key: FolderKey) -> None:
        """Mark the spec as the user's, whose code may run unasked. It needs their consent."""
        self.salt, self.signature = key.salt, key.signature(self._signed_content)

    def is_signed_by(self, key: FolderKey) -> bool:
        return key.has_signed(self._signed_content, self.signature)

    @property
    def _signed_content(self) -> bytes:
        return json.dumps([self.spec, self.spec_folder]).encode()

    @property
    def accepted_code(self) -> dict[str, list[str]]:
        """For each of the user's files, the versions that may be mixed. The last is the latest."""
        return dict(self.launches[-1].get("accepted_code", {})) if self.launches else {}


def read_manifest(storage: Storage, name: str = MANIFEST) -> Manifest | None:
    """Read the manifest or its copy, upgraded to the current format. None where there is none."""
    content = storage.read(name)
    if content is None:
        return None
    data = parse_json(name, content)
    version = data.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BadInput(
            f"{storage.location}: {name} has format {version}, and this packtune reads up to "
            f"{FORMAT_VERSION}: upgrade packtune. If no later packtune wrote it, it is damaged: "
            "delete it, and run the sweep again"
        )
    is_sealed = check_seal(name, content, data)
    if not isinstance(version, int) or version < 1:
        raise NotAManifest(name, "it was not written by packtune as a manifest")
    if version >= FIRST_WITH_CHECKSUMS and not is_sealed:
        raise Damaged(name, "it has no checksum")
    data.pop("originals", None)  # packtune never stores them, and no signature would cover them.
    return build(Manifest, name, upgraded_manifest(data), is_sealed)
