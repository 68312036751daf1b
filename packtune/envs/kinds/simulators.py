"""The kind of a simulator. The driver never builds one, nor imports its code."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from packtune.envs.building.builder import Maker
from packtune.envs.failures import EnvFailure
from packtune.envs.inspection.examining import EnvDoesNotBuild
from packtune.envs.kinds.base import EnvKind
from packtune.envs.kinds.vectors import GymnasiumVectorKind
from packtune.envs.simulators.libraries import library_of, named_maker
from packtune.envs.simulators.process import SimulatorProcess
from packtune.envs.simulators.reports import RecordedPlayer, Report
from packtune.envs.simulators.sources import sources_of
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.run_envs import EnvsWanted, OpenEnvs, SavedEnvs
from packtune.errors import BadInput
from packtune.hyperparameters.env_facts import EnvFacts, EnvTiming
from packtune.search_spaces.configs import UNEXAMINED, RunEnv, digest
from packtune.search_spaces.schema.sections import Recovery

_EXAMINER = "packtune.envs.simulators.examining:Examiner"
# A simulator may take minutes to start, and one command asks for its facts several times. So each
# report is kept, by the env's code and then by its settings. None stands for no simulator.
_reports: dict[tuple[Any, ...], dict[str, Report | None]] = {}


def _reports_on(env: RunEnv) -> dict[str, Report | None]:
    files = [(file, file.stat().st_mtime_ns) for file in sources_of(env).files if file.exists()]
    named = env.reference, env.folder, repr(env.wrappers), repr(env.registered)
    return _reports.setdefault((*named, *env.objects.values(), *files), {})


def report_on(env: RunEnv, stall_seconds: float = Recovery().stall_seconds) -> Report | None:
    """Build and play an env in a process of its own. Raises BadInput if it does not build."""
    known, key = _reports_on(env), digest(dict(env.settings))
    if key not in known:
        known[key] = _examined(replace(env, facts=UNEXAMINED, metrics=()), stall_seconds)
    return known[key]


def _examined(env: RunEnv, stall_seconds: float) -> Report | None:
    try:
        with contextlib.closing(SimulatorProcess(_EXAMINER, env, stall_seconds)) as process:
            report: Report | None = process.call("report")
            if report and report.played:
                with contextlib.suppress(EnvFailure):
                    return report._replace(
                        facts=replace(report.facts, **process.call("way_of_saving"))
                    )
            return report
    except EnvFailure as failure:
        raise EnvDoesNotBuild(f"when it was built in a process of its own, {failure}") from None


class SimulatorKind(EnvKind):
    """A vector env whose arrays are tensors, or others with DLPack. Only the fused engine steps it.

    It is a task of a library, or whatever takes `num_envs` and turns out to give such arrays.
    """

    @staticmethod
    def owns_name(reference: str) -> bool:
        return bool(library_of(reference))

    def claims(self, stall_seconds: float) -> bool:
        """One that does not build apart may need what only the driver has, such as its Ray."""
        sources = sources_of(self.env)
        if sources.has_app or (known := _reports_on(self.env)):
            return sources.has_app or any(known.values())
        with contextlib.suppress(BadInput):
            return sources.may_be_simulator and bool(report_on(self.env, stall_seconds))
        return False

    def maker(self) -> Maker:
        """A stand-in that takes any keyword. Only the simulator's process imports the real one."""
        if library_of(self.env.reference):
            named_maker(self.env.reference)
        return dict

    def libraries(self) -> set[str]:
        simulation = self.env.facts.simulation
        return {"torch", *(simulation.libraries if simulation else ())}

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        self.maker()
        if report := report_on(self.env, stall_seconds):
            if report.facts.mistake:  # It may be mended by the time that it is next examined.
                del _reports_on(self.env)[digest(dict(self.env.settings))]
            return replace(report.facts, timings=[])
        if library_of(self.env.reference):
            raise BadInput("its wrappers must leave its arrays on their device")
        facts = GymnasiumVectorKind(self.env).examine(stall_seconds, ask_lives)
        return replace(facts, kind=facts.kind or GymnasiumVectorKind)

    def _report(self) -> Report:
        if not (report := report_on(self.env)):
            raise BadInput("the env is no longer a simulator")
        return report

    @contextlib.contextmanager
    def player(self) -> Iterator[RecordedPlayer]:
        yield RecordedPlayer(self._report().played)

    def timing(self) -> EnvTiming:
        return EnvTiming(*self.env.facts.step_time)

    def spaces(self) -> Spaces:
        simulation = self.env.facts.simulation or self._report().facts.simulation
        assert simulation
        return simulation.spaces

    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> OpenEnvs:
        raise BadInput("a simulator is stepped only while it trains; evaluation_video films it")
