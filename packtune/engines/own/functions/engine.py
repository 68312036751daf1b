"""The `trainer` engine: a Python function that reports, called in a process of its own."""

import inspect
import json
import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence

import cloudpickle

from packtune.child_processes import IMPORT_ROOT, module_command
from packtune.engines.own.base import OwnEngine
from packtune.engines.own.processes import REPORT_PIPE, Chunk, Launch
from packtune.engines.own.reports import Lines, Report
from packtune.engines.own.trainer import ProcessTrainer
from packtune.engines.own.variables import trainer_variables
from packtune.engines.trainer import Allocation, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.search_spaces.configs import Run
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import resolved
from packtune.store.runs.checkpoints import EngineState
from packtune.user_code import load_attribute, trying_user_code

_MAIN = "packtune.engines.own.functions.main"


class FunctionEngine(OwnEngine):
    name = "trainer"

    def __init__(self, spec: Spec) -> None:
        assert spec.trainer
        self.identity = self._reference = spec.trainer

    def spec_faults(self, spec: Spec) -> Iterator[Remark]:
        if spec.stop.iterations:
            yield ("stop", "iterations"), "a trainer counts in the steps that it reports"
        try:
            with trying_user_code():
                train = spec.objects.get(self._reference)
                train = train or load_attribute(self._reference, spec.folder)
            inspect.signature(train).bind("params", "run")
        except BadInput as error:
            yield ("trainer",), str(error)
        except TypeError:
            yield ("trainer",), "it must take two arguments, as in 'def train(params, run)'"
        else:
            if inspect.isgeneratorfunction(train) or inspect.iscoroutinefunction(train):
                yield ("trainer",), "it must be a plain function that calls run.report"

    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        return FunctionTrainer(self._reference, runs[0], allocation, watch.seconds)


class FunctionTrainer(ProcessTrainer):
    subject = "the trainer"

    def __init__(self, reference: str, run: Run, allocation: Allocation, stall: float) -> None:
        super().__init__(run, allocation, stall)
        self._reference, self._lines = reference, Lines()

    def launch(self) -> Launch:
        run, allocation = self.run, self.allocation
        call = {
            "reference": self._reference,
            "function": cloudpickle.dumps(run.env.objects.get(self._reference)),
            "spec_folder": run.env.folder.absolute(),
            "import_path": [os.path.abspath(each) for each in sys.path],
            "params": resolved(self.params.for_trainer),
            "pause_at": allocation.pause_at,
            "pipe": REPORT_PIPE,
            "run": {
                "seed": run.seed,
                "steps": allocation.steps,
                "device": allocation.device,
                "folder": self.work.files,
                "env": run.env.reference or None,
            },
        }
        (path := self.scratch / "call.pickle").write_bytes(pickle.dumps(call))
        variables = trainer_variables(allocation, self.params.num_cpus, run.seed, [IMPORT_ROOT])
        command = module_command(_MAIN, path)
        return Launch(command, variables, self.work.files, has_report_pipe=True)

    def reports_in(self, chunk: Chunk) -> Iterator[Report]:
        for line in self._lines.feed(chunk.data):
            if line.endswith(b"}]"):  # One that a kill has cut short does not.
                steps, score, metrics, code = json.loads(line)
                self.code |= code
                yield Report(steps, score, metrics)

    def never_reported(self, name: str | None) -> str:
        if name is None:
            return "the trainer returned and never called run.report(steps=..., score=...)"
        given = ", ".join(sorted(self._rows.given)) or "no metric"
        return f"the trainer never reported '{name}'; it reported {given}"
