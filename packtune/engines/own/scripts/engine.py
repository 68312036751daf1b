"""The `script` engine: any command that prints its score, or logs it to W&B or TensorBoard."""

from collections.abc import Iterator, Mapping, Sequence

from packtune.engines.own.base import OwnEngine
from packtune.engines.own.scripts.files import CODE_SUFFIXES, ScriptFiles, runs_module_in
from packtune.engines.own.scripts.trainer import ScriptTrainer
from packtune.engines.trainer import Allocation, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import suggestion
from packtune.hyperparameters.own_trainers import ESCAPED
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.commands import (
    ALL_PARAMETERS,
    RUN_VALUES,
    SETTINGS,
    placeholders,
    spread_names,
)
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import texts_in
from packtune.store.runs.checkpoints import EngineState

_COMMAND = "script", "command"


class ScriptEngine(OwnEngine):
    name = "script"

    def __init__(self, spec: Spec) -> None:
        assert spec.script
        self._script, self.identity = spec.script, spec.script.model_dump(exclude_defaults=True)
        self._has_overrides = not spec.has_first_defaults
        if not (spec.script.cwd or spec.has_first_defaults) and runs_module_in(
            spec.script, spec.folder
        ):
            self._script = spec.script.model_copy(update={"cwd": "."})
        self._only_in_config = [
            name for name, column in self._unpassed(spec).items() if column in spec.searched
        ]

    def _unpassed(self, spec: Spec) -> dict[str, str]:
        """Find the parameters that the command line does not pass. Maps each name to its column."""
        own = {name.removeprefix(ESCAPED): name for name in spec.params}
        passed, template = placeholders(self._script.command), self._script.settings
        has_settings = any(name in passed and name not in own for name in SETTINGS)
        passed += placeholders(texts_in(template)) if has_settings else []
        takes_all = any(name in passed and name not in own for name in ALL_PARAMETERS)
        if takes_all or (has_settings and template is None):
            return {}
        exempt = (*passed, *spec.params_class.declared, "seed")
        return {name: column for name, column in own.items() if name not in exempt}

    def spec_faults(self, spec: Spec) -> Iterator[Remark]:
        files = ScriptFiles(self._script, spec.folder)
        yield from self._placeholder_faults(spec)
        if files.cwd and not files.cwd.is_dir():
            yield ("script", "cwd"), f"there is no folder {files.cwd}"
            return
        template = self._script.settings
        for name, column in self._unpassed(spec).items():
            if template is not None and name not in placeholders(texts_in(template)):
                advice = f'add {name}: "{{{name}}}" to script.settings'
                yield ("params", column), f"the script never gets it: {advice}"
            elif template is None and not files.may_use_wandb:
                advice = f'add "--{name}={{{name}}}", or script.settings if it reads wandb.config'
                yield ("params", column), f"the command never gets it: {advice}"
        yield from ((_COMMAND, fault) for fault in files.faults())
        if spec.stop.iterations:
            yield ("stop", "iterations"), "a script has no iterations; use stop.steps"

    def _placeholder_faults(self, spec: Spec) -> Iterator[Remark]:
        command, settings = self._script.command, texts_in(self._script.settings)
        own = {name.removeprefix(ESCAPED): name for name in spec.params}
        for where, texts in ((_COMMAND, command), (("script", "settings"), settings)):
            values = (name for name in RUN_VALUES if where == _COMMAND or name not in SETTINGS)
            known, used = [*own, *values, *spec.params_class.declared], placeholders(texts)
            for name in [name for name in used if name not in known]:
                advice = f"{suggestion(name, known)} ({{{{{name}}}}} gives the braces themselves)"
                yield where, f"{{{name}}} is not under params; {advice}"
            for name, key, is_set in (
                ("steps", "stop.steps", spec.stop.steps),
                ("env", "env", spec.env),
            ):
                if name in used and name not in own and not is_set:
                    yield where, f"{{{name}}} needs {key}"
            for names in (each for each in spread_names(texts) if len(set(each)) > 1):
                yield where, f"one argument can spread one list, and not {' and '.join(names)}"
        if spec.envs[1:] and ("env" not in placeholders([*command, *settings]) or "env" in own):
            yield ("env",), "the command has no {env} that would tell these apart"
        for name in (name for name, column in own.items() if spec.params[column].when):
            if f"{{{name}}}" in command:
                reason = "is left out where its condition fails, so join it to its flag with '='"
                yield _COMMAND, f"{{{name}}} {reason}"
            elif f"{{{name}*}}" in command:
                flag = command[command.index(f"{{{name}*}}") - 1]
                if flag.startswith("-") and name not in placeholders([flag]):
                    reason = f'is left out where its condition fails, so write "{flag}{{{name}?}}"'
                    yield _COMMAND, f"{{{name}*}} {reason}"

    def spec_warnings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
        files = ScriptFiles(self._script, spec.folder)
        repeats = spec.seeds[1:] or spec.checks.reruns or spec.checks.confirm_seeds
        used = placeholders([*self._script.command, *texts_in(self._script.settings)])
        if repeats and "seed" not in used and not files.may_use_wandb:
            outcome = "runs that come out the same count as one"
            yield _COMMAND, f"it has no {{seed}}, so every seed runs the same command; {outcome}"
        for name, home in filter(None, map(files.find, self._script.command[1:])):
            if home != files.cwd and not name.endswith(CODE_SUFFIXES):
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
        return ScriptTrainer(
            self._script,
            runs[0],
            allocation,
            watch.seconds,
            self._only_in_config,
            self._has_overrides,
        )
