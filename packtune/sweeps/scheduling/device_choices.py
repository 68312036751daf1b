"""Keeps what `num_gpus: auto` has chosen for a sweep's runs, so that a later launch does alike."""

from collections.abc import Iterable

from packtune.search_spaces.configs import Run, run_key
from packtune.store.manifest import Manifest
from packtune.sweeps.resume.ledger import Ledger

_KEY = "devices"


class DeviceChoices:
    """For each shape, the seeds that train on the CPUs and those that train on cards.

    Each launch's entry in the manifest holds the choices that it made, by shape and by 'cpu' or
    'gpu'.
    """

    def __init__(self, ledger: Ledger, manifest: Manifest) -> None:
        self._ledger, self._manifest = ledger, manifest
        self._on_cpu = {
            (shape, seed): kind == "cpu"
            for launch in manifest.launches
            for shape, kinds in launch.get(_KEY, {}).items()
            for kind, seeds in kinds.items()
            for seed in seeds
        }

    def store_in(self, manifest: Manifest) -> None:
        """Keep further choices in this manifest's last launch."""
        self._manifest = manifest

    def is_on_cpu(self, run: Run) -> bool | None:
        """Whether a run trains on the CPUs, or None if that is not chosen yet.

        A run that has begun stays where it is, and so do its reruns.
        """
        record = self._ledger.records.get(run_key(run.run_id, 0))
        if record and record.iterations:
            return not record.gpu_share
        return self._on_cpu.get((run.shape, run.seed))

    def add(self, choices: Iterable[tuple[Run, bool]]) -> None:
        """Store whether each run is on the CPUs, before any of them trains."""
        new = {(run.shape, run.seed): is_on_cpu for run, is_on_cpu in choices}
        self._on_cpu |= new
        for (shape, seed), is_on_cpu in new.items():
            kinds = self._manifest.launches[-1].setdefault(_KEY, {}).setdefault(shape, {})
            kinds.setdefault("cpu" if is_on_cpu else "gpu", []).append(seed)
        if new:
            self._ledger.folder.write_manifest(self._manifest)
