"""The `script` engine: any command, whose score comes from TensorBoard or from JSON lines."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packtune.algorithms.own_trainers import ESCAPED
from packtune.engines.base import Allocation, Trainer
from packtune.engines.own.base import OwnEngine
from packtune.engines.own.processes import Launch
from packtune.engines.own.reports import Report
from packtune.engines.own.sources import ScriptReports
from packtune.engines.own.trainer import ProcessTrainer
from packtune.engines.own.variables import device_name, search_path, trainer_variables
from packtune.envs.stalls import StallWatch
from packtune.errors import close_name, suggestion
from packtune.search_spaces.commands import (
    ALL_PARAMETERS,
    RUN_VALUES,
    SETTINGS,
    file_beside,
    filled,
    filled_settings,
    nested,
    overrides_in,
    placeholders,
    texts_in,
)
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.document import KeyPath
from packtune.search_spaces.spec import Script, Spec
from packtune.store.checkpoints import EngineState
from packtune.user_code import file_hash

_COMMAND = "script", "command"
# Any other file that a command names may be one that it writes.
_CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin")
_MOST_LISTED = 40


class ScriptEngine(OwnEngine):
    name = "script"

    def __init__(self, spec: Spec) -> None:
        assert spec.script
        self._script = spec.script

    @property
    def identity(self) -> Any:
        return self._script.model_dump(exclude_defaults=True)

    def spec_faults(self, spec: Spec) -> Iterator[tuple[KeyPath, str]]:
        command = self._script.command
        used = placeholders([*command, *texts_in(self._script.settings)])
        own = {name.removeprefix(ESCAPED): name for name in spec.params}
        known = [*own, *RUN_VALUES, *spec.params_class.declared]
        for name in [name for name in used if name not in known]:
            advice = f"{suggestion(name, known)} ({{{{{name}}}}} gives the braces themselves)"
            yield _COMMAND, f"{{{name}}} is not under params; {advice}"
        for name, key, is_set in (
            ("steps", "stop.steps", spec.stop.steps),
            ("env", "env", spec.env),
        ):
            if name in used and name not in own and not is_set:
                yield _COMMAND, f"{{{name}}} needs {key}"
        if spec.envs[1:] and ("env" not in used or "env" in own):
            yield ("env",), "the command has no {env} that would tell these apart"
        takes_all = any(name in used and name not in own for name in ALL_PARAMETERS)
        takes_all |= self._script.settings is None and any(name in used for name in SETTINGS)
        for name, column in own.items():
            if not takes_all and name not in (*used, *spec.params_class.declared, "seed"):
                yield ("params", column), f'the command never gets it: add "--{name}={{{name}}}"'
            if spec.params[column].when and f"{{{name}}}" in command:
                reason = "is left out where its condition fails, so join it to its flag with '='"
                yield _COMMAND, f"{{{name}}} {reason}"
        yield from ((_COMMAND, fault) for fault in _missing_files(command, spec.folder))
        if spec.stop.iterations:
            yield ("stop", "iterations"), "a script has no iterations; use stop.steps"

    def spec_warnings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[tuple[KeyPath, str]]:
        repeats = spec.seeds[1:] or spec.checks.reruns or spec.checks.confirm_seeds
        if repeats and "seed" not in placeholders(self._script.command):
            yield _COMMAND, "it has no {seed}, so every seed runs the same command"
        for argument in self._script.command[1:]:
            if (name := file_beside(argument, spec.folder)) and not name.endswith(_CODE_SUFFIXES):
                advice = (
                    f"if they write it, name it {{folder}}/{name}, and else {{spec_folder}}/{name}"
                )
                yield _COMMAND, f"all runs get the one {name} beside the spec; {advice}"

    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        return ScriptTrainer(self._script, runs[0], allocation, watch.seconds)


def _missing_files(command: Sequence[str], folder: Path) -> Iterator[str]:
    """An absolute path may exist on a cluster's nodes alone, so it is not looked for."""
    program, *others = (
        "" if placeholders([each]) or os.path.isabs(each) else each for each in (*command, "")
    )
    if program and not shutil.which(program, path=search_path()):
        if not (folder / program).is_file():
            yield f"there is no program '{program}', on the PATH or beside the spec"
        elif not os.access(folder / program, os.X_OK):
            yield f"{program} is not executable; put its interpreter first, such as python"
    script = others[0]
    if script.endswith((".py", ".sh")) and "=" not in script and not (folder / script).is_file():
        files = [file.name for file in (folder / script).parent.glob(f"*{script[-3:]}")]
        hint = f"; {suggestion(Path(script).name, files)}" if files else ""
        yield f"there is no file {folder / script}{hint}"


class ScriptTrainer(ProcessTrainer):
    subject = "the command"

    def __init__(self, script: Script, run: Run, allocation: Allocation, stall: float) -> None:
        super().__init__(run, allocation, stall)
        self._script, self._used = script, placeholders(script.command)
        self.knows_budget = "steps" in self._used and "steps" not in self.params.for_trainer
        metrics = [each.name for each in run.env.metrics]
        self._source = ScriptReports(script.score, script.steps, metrics, self.work.files)

    def launch(self) -> Launch:
        run, own, folder = self.run, self.params.for_trainer, self.run.env.folder.absolute()
        values = {name: getattr(self.params, name) for name in self.params.declared} | {
            "seed": run.seed,
            "steps": self.allocation.steps,
            "env": run.env.reference,
            "device": device_name(self.allocation),
            "folder": self.work.files,
            "spec_folder": folder,
            "params": own,
            "params_file": self.work.params,
        }
        template = self._script.settings
        (settings,) = [nested(own)] if template is None else filled_settings(template, values | own)
        values |= {"settings": settings, "settings_file": self.work.settings}
        if "params_file" in self._used:
            self.work.params.write_text(json.dumps(own))
        if "settings_file" in self._used:
            self.work.settings.write_text(json.dumps(settings, default=str))
        written = zip(self._script.command, overrides_in(self._script.command), strict=True)
        arguments = [a for each, kind in written for a in filled(each, values | own, kind)]
        command = [self._located(each, folder) for each in arguments]
        cpus = self.params.num_cpus
        return Launch(command, trainer_variables(self.allocation, cpus, run.seed, [folder]))

    def _located(self, argument: str, folder: Path) -> str:
        if not (name := file_beside(argument, folder)):
            return argument
        if name.endswith(_CODE_SUFFIXES):
            self.code[os.path.normpath(name)] = file_hash(folder / name)
        return argument.removesuffix(name) + str(folder / name)

    def reports_in(self, data: bytes) -> Iterable[Report]:
        return self._source.from_output(data)

    def reports_elsewhere(self, is_last: bool) -> Iterable[Report]:
        return self._source.from_files(is_last)

    def is_reporting_other_names(self) -> bool:
        return bool(self._source.seen)

    def never_reported(self, name: str | None) -> str:
        name, seen = name or self._script.score, sorted(self._source.seen)
        if not seen:
            return (
                f"the command never reported '{name}': it wrote no TensorBoard scalar under its "
                "working folder, and no JSON line"
            )
        listed = ", ".join(seen[:_MOST_LISTED]) + (", ..." if seen[_MOST_LISTED:] else "")
        hint = close_name(name, seen, cutoff=0.6)
        return f"the command never reported '{name}'; it wrote {listed}" + (
            f"; {hint}" if hint else ""
        )
