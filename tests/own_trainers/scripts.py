"""Small trainers, written into a test's folder."""

import json
import pathlib
import textwrap

import psutil

import packtune

PRELUDE = """\
import json, os, pathlib, subprocess, sys, time
def say(steps, **values):
    print(json.dumps({"steps": steps, **values}))
"""


def write_spec(folder, spec):
    (folder / "spec.json").write_text(json.dumps({"loggers": []} | spec))
    return folder / "spec.json"


def script(folder, body, *arguments, score="score", **keys):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    command = ["python", "train.py", *arguments]
    return write_spec(folder, {"script": {"command": command, "score": score}} | keys)


def function(folder, body, **keys):
    source = "def train(params, run):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    (folder / "train.py").write_text(PRELUDE + source)
    return write_spec(folder, {"trainer": "train.py:train"} | keys)


def sweep(spec, *overrides, **options):
    return packtune.run(spec, spec.parent / "out", overrides=overrides, **options)


def only_run(spec, *overrides, **options):
    (run,) = sweep(spec, *overrides, **options).runs.to_dict("records")
    return run


def work_file(folder, name):
    (path,) = (folder / "out" / "work").glob(f"*-0/{name}")
    return path


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def files_with(folder, *texts):
    files = filter(pathlib.Path.is_file, folder.rglob("*"))
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]
