"""The base class that every search method implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Set
from typing import ClassVar

from packtune.search_spaces.configs import Config
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.worker.jobs import Job


class SearchMethod(ABC):
    """Decides which runs a sweep trains, given the results that its folder holds.

    The driver asks for `jobs` at the start, and again whenever a trial has ended. A method keeps
    its decisions in the folder, so that a resumed sweep takes the same ones.
    """

    is_adaptive: ClassVar[bool] = False
    """Whether later configs depend on earlier results. A stored sweep's space is then fixed."""
    options: ClassVar[tuple[str, ...]] = ()
    """The keys under `search` that it reads, beyond those that every method has."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """Further keys of the spec on which its decisions rest, so that a stored sweep keeps them."""

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        self.spec, self.ledger = prepared.spec, ledger
        self.repairs: list[str] = []
        """A line on each of its stored decisions that was lost, and has been taken again."""

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Iterator[tuple[KeyPath, str]]:
        """Yield the key and message of each fault that the spec has under this method.

        `faulty` names the entries that did not validate.
        """
        if not (spec.search.samples or spec.search.seconds):
            method = spec.search.method
            yield ("search", "samples"), f"is required by method {method}, unless it has seconds"

    @classmethod
    def config_faults(cls, spec: Spec, configs: Sequence[Config]) -> Iterator[tuple[KeyPath, str]]:
        """As `spec_faults`, for what shows only once a valid spec is expanded."""
        return iter(())

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int | None:
        """The most runs that it asks for at a time, if that is not all of them."""
        return None

    @property
    @abstractmethod
    def configs(self) -> list[Config]:
        """The configs that the search has asked for so far."""

    @abstractmethod
    def jobs(self, busy: Set[str]) -> list[Job]:
        """Returns the jobs to start now. `busy` holds the keys of the queued and training runs."""
