"""Starts one run of a script, and reads what it reports."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from packtune.engines.own.processes import Chunk, Launch
from packtune.engines.own.reports import BadReport, Lines, Report
from packtune.engines.own.scripts import wandb_scripts
from packtune.engines.own.scripts.files import CODE_SUFFIXES, ScriptFiles
from packtune.engines.own.scripts.mirror import Mirror
from packtune.engines.own.scripts.sources import ScriptReports
from packtune.engines.own.trainer import ProcessTrainer
from packtune.engines.own.variables import STARTUP, trainer_variables
from packtune.engines.trainer import Allocation
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.commands import (
    filled,
    filled_settings,
    nested,
    overrides_in,
    placeholders,
)
from packtune.search_spaces.schema.sections import Script
from packtune.secret_values import resolved, texts_in
from packtune.user_code import file_hash

# Hydra looks for the file that follows one of these along its own search path.
_CONFIG_NAME = ("--config-name", "-cn")


class ScriptTrainer(ProcessTrainer):
    """Runs a spec's `script` for one run.

    It writes a request file for the hooks in `startup/`, which run inside the script and send
    messages back. `only_in_config` are the searched parameters that reach the script only through
    `wandb.config`. `has_overrides` writes `name=value` arguments in Hydra's syntax.
    """

    subject = "the command"

    def __init__(
        self,
        script: Script,
        run: Run,
        allocation: Allocation,
        stall: float,
        only_in_config: Collection[str],
        has_overrides: bool,
    ) -> None:
        super().__init__(run, allocation, stall, [script.command, script.settings])
        self._script, self._has_overrides = script, has_overrides
        self._used = placeholders([*script.command, *texts_in(script.settings)])
        self.knows_budget = "steps" in self._used and "steps" not in self.params.for_trainer
        self._metrics = [each.name for each in run.env.metrics]
        self._source = ScriptReports(
            script.score, script.steps, self._metrics, self.work.files, self.mask
        )
        self._files = files = ScriptFiles(script, run.env.folder)
        self._mirror = files.root and Mirror(files.root, self.work.files, self.work.borrowed)
        present = [name for name in only_in_config if name in self.params.for_trainer]
        self._reads = wandb_scripts.ConfigReads(present, script.settings)
        (self.scratch / "messages").touch()
        self._messages, self._lines = (self.scratch / "messages").open("rb"), Lines()

    @property
    def has_steps(self) -> bool:
        return self._source.has_steps

    def launch(self) -> Launch:
        folder = self._seen_at(self._files.cwd) if self._files.cwd else self.work.files
        if self._mirror:
            self.work.is_borrowed = self._mirror.is_borrowed
            self._mirror.fill(Path(self.allocation.location), folder.relative_to(self.work.files))
        values, settings = self._values()
        self._write_request(settings)
        written = self._script.command
        kinds = (each and self._has_overrides for each in overrides_in(written))
        arguments = [a for w, k in zip(written, kinds, strict=True) for a in filled(w, values, k)]
        command = list(map(self._located, arguments, [None, *arguments]))
        folders = [STARTUP, *map(self._seen_at, self._files.homes)]
        variables = trainer_variables(self.allocation, self.params.num_cpus, self.run.seed, folders)
        wandb_folder = self.scratch if self.mask else self.work.files
        variables = wandb_scripts.with_wandb_variables(variables, wandb_folder)
        # Or `git status` would write to the index of the user's repository.
        variables |= {"GIT_OPTIONAL_LOCKS": "0"} if self._mirror else {}
        return Launch(command, variables | {"PWD": str(folder)}, folder)

    def _values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return each placeholder's value and the script's settings, and write any that are files.

        Where the run has a secret, those files go into the temporary folder.
        """
        run, own, template = self.run, resolved(self.params.for_trainer), self._script.settings
        home = self.scratch if self.mask else self.work.files.parent
        values: dict[str, Any] = {
            name: getattr(self.params, name) for name in self.params.declared
        } | {
            "seed": run.seed,
            "steps": self.allocation.steps,
            "env": run.env.reference,
            "device": self.allocation.device,
            "folder": str(self.work.files),
            "spec_folder": str(self._files.folder),
            "params": own,
            "params_file": str(home / "params.json"),
            "settings_file": str(home / "settings.json"),
        }
        values["settings"] = nested(own)
        if template is not None:
            (settings,) = filled_settings(template, values | own)
            values["settings"] = resolved(settings)
        for name in (name for name in ("params", "settings") if f"{name}_file" in self._used):
            Path(values[f"{name}_file"]).write_text(json.dumps(values[name]))
        return values | own, values["settings"]

    def _write_request(self, settings: dict[str, Any]) -> None:
        mirror = self._mirror
        request = {
            "settings": settings,
            "seed": self.run.seed,
            "score": self._script.score,
            "steps": self._script.steps,
            "metrics": self._metrics,
            "is_online": wandb_scripts.may_go_online(),
            "wandb_folder": self.scratch if self.mask else None,
            "links": [self.work.files, mirror.source] if mirror and mirror.has_links else None,
        }
        (self.scratch / "request.json").write_text(json.dumps(request, default=str))

    def _seen_at(self, path: Path) -> Path:
        """The path of a user's file as the script sees it: in the mirror, if that has it."""
        root, path = self._files.root, Path(os.path.normpath(path))
        return (
            self.work.files / path.relative_to(root) if root and path.is_relative_to(root) else path
        )

    def _located(self, argument: str, before: str | None) -> str:
        """Rewrite an argument that names a user's file, so that it is found from the run's folder.

        It also records the hash of a code file. `before` is the previous argument.
        """
        if not (found := self._files.find(argument)):
            return argument
        name, home = found
        path, seen = home / name, self._seen_at(home / name)
        if is_code := name.endswith(CODE_SUFFIXES):
            self.code[os.path.relpath(path, self._files.folder)] = file_hash(path)
        if before is None:
            return str(seen if is_code and self._mirror else path)
        is_mirrored = seen.is_relative_to(self.work.files)
        is_config_name = before in _CONFIG_NAME or argument.partition("=")[0] in _CONFIG_NAME
        if (is_mirrored and home == self._files.cwd) or is_config_name:
            return argument
        return argument.removesuffix(name) + str(seen if is_mirrored else path)

    def reports_in(self, chunk: Chunk) -> Iterable[Report]:
        return self._source.from_output(chunk.data, chunk.is_errors)

    def reports_elsewhere(self, is_last: bool) -> Iterator[Report]:
        # Messages again after the files, so that all that came before their scores is known.
        yield from self._from_messages()
        yield from self._source.from_files(is_last)
        yield from self._from_messages()

    def _from_messages(self) -> Iterator[Report]:
        data = self._messages.read()
        for kind, *rest in map(_message, self._lines.feed(data) if data else ()):
            if kind == "import":
                module, path, version = rest
                if original := self._files.original(module, Path(path), self.work.files):
                    self.code.setdefault(self._files.name_of(original), version)
            elif kind == "wandb.init":
                self._source.uses_wandb = True
                self._reads.on_init(*rest)
            elif kind == "wandb.config":
                self._reads.on_read(*rest)
            elif kind:
                yield from self._source.from_wandb(kind, *rest)

    def check_first_score(self) -> None:
        if fault := self._reads.fault(self._files.mentions):
            raise BadReport(fault)

    def last_notes(self) -> Iterator[str]:
        for name in self._reads.unread:
            yield f"the script never read {name} from wandb.config, so it had no effect"
        for path in self._mirror.changed_originals() if self._mirror else ():
            yield f"{path} in script.cwd changed meanwhile; if runs write it, name it in {{folder}}"
        if self.allocation.steps and not self.has_steps:
            yield "wandb.log got no steps, so its calls count as steps; script.steps names a key"

    def is_reporting_other_names(self) -> bool:
        return self._source.is_reporting

    def never_reported(self, name: str | None) -> str:
        return self._source.never_reported(name or self._script.score)

    def advice_on_exit(self) -> str | None:
        """Suggest `script.cwd` if the script crashed for lack of a file beside the spec."""
        last = "".join(self._log.last_lines(1))
        name = last.rpartition(": ")[2].strip("'\"").removeprefix(f"{self.work.files}/")
        is_beside = not os.path.isabs(name) and os.path.exists(self._files.folder / name)
        if not self._mirror and "No such file" in last and is_beside:
            return "to work in the spec's folder, set script.cwd to '.'"
        return None

    def clean_up(self) -> None:
        self._messages.close()
        if self.mask:
            wandb_scripts.keep_files_without_secrets(self.scratch, self.work.files, self.mask)
        if self._mirror:
            self._mirror.clear()


def _message(line: bytes) -> list[Any]:
    """Parse one message from the script's hooks. One that was cut short gives an empty kind."""
    try:
        return list(json.loads(line))
    except ValueError:
        return [""]
