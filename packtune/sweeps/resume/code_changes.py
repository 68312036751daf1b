"""Refuses to add to a sweep whose runs were trained with other code than the user has now."""

from collections.abc import Iterable

from packtune.errors import BadInput
from packtune.provenance.code_hashes import GONE, UserCode, hashes_of_setup
from packtune.provenance.program_hashes import hashes_of_objects, hashes_of_program
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger

Versions = dict[str, list[str]]


def driver_code(prepared: PreparedSweep) -> dict[str, str]:
    """The hashes of the user's code that reaches the workers by value, and not as a file."""
    spec = prepared.spec
    hashes = hashes_of_setup(spec.setup, spec.folder) if spec.setup else {}
    for each in prepared.configs[0].on_each_env:
        hashes |= hashes_of_program(each.env.registered)
    return hashes | hashes_of_objects(spec.objects)


def accepted_code(code: UserCode, ledger: Ledger, before: Versions, accept: bool) -> Versions:
    """The versions of each file that the sweep may mix from now on, the current one last.

    `before` is that of the last launch. Raises BadInput for a further change, unless `accept`.
    Mending the env of failed runs needs no acceptance, where all those runs are retried.
    """
    stored = [record for record in ledger.records.values() if record.has_result]
    staying = [r for r in stored if not (r.status == "failed" and r.key in ledger.to_retry)]
    changed = [
        name
        for name, versions in _mixed(code, staying).items()
        if not (set(versions) <= set(before.get(name, ())) and versions[-1] == before[name][-1])
    ]
    if changed and not accept:
        raise BadInput(
            *(
                f"{name} has changed since runs in {ledger.folder.location} used it"
                for name in changed
            ),
            "Runs of different code would be ranked together. Undo the change, choose another "
            "--out, or pass --accept-code-change (accept_code_change=True).",
        )
    return _mixed(code, stored)


def _mixed(code: UserCode, records: Iterable[RunRecord]) -> Versions:
    """The files that have several versions among these runs and the code as it is now."""
    seen: dict[str, set[str]] = {}
    for record in records:
        for name, versions in record.code.items():
            seen.setdefault(name, set()).update(versions)
    now = dict.fromkeys(seen, GONE) | code.current(seen)
    found = {name: [*sorted(seen[name] - {now[name]}), now[name]] for name in sorted(seen)}
    return {name: versions for name, versions in found.items() if len(versions) > 1}
