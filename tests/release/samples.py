"""Sample folders of each format, and what the release that wrote them made of them."""

import json
import pickle
import shutil

import torch

from packtune.engines.compilers import c_compiler
from packtune.provenance.versions import ARITHMETIC, processor, versions
from packtune.store.files.pickle_seal import sealed_pickle
from packtune.store.migrations import FIRST_WITH_CHECKSUMS
from tests.helpers import DATA


def pinned(name, format=1):
    return json.loads((DATA / f"release-{format}" / f"{name}.json").read_text())


SAMPLES = pinned("samples") | pinned("samples", format=4) | pinned("samples", format=5)
# The same sweep, so the same results.
SAMPLES["format-2"] = SAMPLES["format-3"] = SAMPLES["format-1-own-env"]


def copy_of(name, tmp_path, keeps_revision=False):
    """A copy with its spec beside it, as if this machine had written it.

    Under other versions, another compiler, processor or revision of the arithmetic, a resumed run
    rightly says `inexactly`. That must not hide a checkpoint that has stopped loading.
    """
    out = shutil.copytree(DATA / name, tmp_path / "out")
    manifest = json.loads((out / "sweep.json").read_text())
    (out / "spec.json").write_text(json.dumps(manifest["spec"]))
    here = versions() | {"instructions": torch.backends.cpu.get_cpu_capability()}
    here["processor"] = processor()
    here |= {} if keeps_revision else {"arithmetic": ARITHMETIC}
    for path in out.glob("checkpoints/*.pickle"):
        checkpoint = pickle.loads(path.read_bytes())
        facts = checkpoint["record"]["replay"]
        facts.update(here, compiler=facts["compiler"] and c_compiler().version)
        content = pickle.dumps(checkpoint)
        if manifest["format"] >= FIRST_WITH_CHECKSUMS:
            content = sealed_pickle(content, manifest["sweep_id"], path.stem)
        path.write_bytes(content)
    return out
