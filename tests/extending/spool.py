"""A launcher from outside the package: its jobs wait in a folder until someone follows them."""

import contextlib
import io
import shutil
from pathlib import Path

from packtune.cli import job_main
from packtune.cluster.launchers.base import Launcher
from packtune.errors import BadInput
from packtune.resources.machines.nodes import Node


class Spool(Launcher):
    usage = "Queue the sweep in ./spool. With --print, only show what would be queued."
    flags = ("--print",)

    def submit(self, submission, say):
        submission.plan([Node("spool", 1, 0)])
        if "--print" in submission.flags:
            print(submission.out, *submission.arguments)
            return None
        job = f"spool-{len(list(Path('spool').glob('*')))}"
        (folder := Path("spool", job)).mkdir(parents=True)
        submission.write_request(folder, submission.spec.folder, None)
        (folder / "log").touch()
        return job

    def _folder(self, job):
        if not Path("spool", job).exists():
            raise BadInput(f"the spool has no job {job}")
        return Path("spool", job).absolute()

    def status(self, job):
        return f"{job}: {'ended' if (self._folder(job) / 'exit').exists() else 'waiting'}"

    def logs(self, job):
        return (self._folder(job) / "log").read_text()

    def follow(self, job, show):
        folder = self._folder(job)
        if not (folder / "exit").exists():
            with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
                (folder / "exit").write_text(str(job_main.main()))
            (folder / "log").write_text(output.getvalue())
        show(self.logs(job))

    def exit_status(self, job):
        return int((self._folder(job) / "exit").read_text())

    def stop(self, job):
        shutil.rmtree(self._folder(job))
