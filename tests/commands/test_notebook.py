"""A notebook that runs a sweep, on a real kernel and its own Ray."""

import asyncio
from collections import Counter

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import packtune
from tests.helpers import ROOT, tiny

CELLS = {
    "first": f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
sys.modules["ipywidgets"] = None
import packtune

spec = {tiny(stop={"iterations": 1})!r}
first = packtune.run(spec, "first", cpus=1)
""",
    "spec": """
from ray import tune

spec["params"]["lr"] = tune.loguniform(1e-3, 1e-2)
spec |= {"search": {"method": "random", "samples": 3}, "seeds": 3, "stop": {"iterations": 600}}
""",
    "plan": "packtune.plan(spec, cpus=1)",
    "interrupted": 'packtune.run(spec, "out", cpus=1)',
    "stopped": 'packtune.load("out")',
    "resumed": 'packtune.run(spec, "out", cpus=1)',
    "plot": 'packtune.load("out").plot()',
    "pyplot": "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
    "plot after pyplot": 'packtune.load("out").plot()',
    "unshown plot": 'figure = packtune.load("out").plot()',
}


class InterruptingClient(NotebookClient):
    """Presses the notebook's stop button once the bar of the cell 'interrupted' has a score."""

    def process_message(self, msg, cell, cell_index):
        name = list(CELLS)[cell_index]
        if msg["msg_type"] == "update_display_data":
            self.updates[name] += 1
            has_score = "best so far" in msg["content"]["data"]["text/plain"]
            if name == "interrupted" and has_score and not self.interruption:
                self.interruption = asyncio.ensure_future(self.km.interrupt_kernel())
        if msg["msg_type"] == "error":
            kernel = psutil.Process(self.km.provisioner.pid)
            self.left_running = [each.name() for each in kernel.children(recursive=True)]
        return super().process_message(msg, cell, cell_index)


def kinds(cell):
    return [each.output_type for each in cell.outputs]


@pytest.mark.long
def test_a_notebook_plans_runs_is_interrupted_resumes_and_plots(tmp_path, monkeypatch):
    # A new user, for whom Ray has yet to make its token.
    monkeypatch.setenv("HOME", str(tmp_path))
    # With this variable, ipykernel would not pass on what native code and Ray's processes print.
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    client = InterruptingClient(
        notebook,
        kernel_name="python3",
        allow_errors=True,
        resources={"metadata": {"path": tmp_path}},
    )
    client.updates, client.interruption = Counter(), None
    client.execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    cells, sweep = dict(zip(CELLS, notebook.cells, strict=True)), packtune.load(tmp_path / "out")

    assert kinds(cells["first"]) == ["display_data"]
    assert cells["plan"].outputs[0].data["text/plain"].startswith("sweep: 3 configs x 3 seeds")

    assert kinds(cells["interrupted"]) == ["display_data", "error"]
    bar, error = cells["interrupted"].outputs
    assert '<progress value="0.' in bar.data["text/html"]
    assert "9 unfinished" in bar.data["text/plain"]
    assert (error.ename, len(error.traceback)) == ("KeyboardInterrupt", 1)
    assert client.left_running == []
    assert "so far" in cells["stopped"].outputs[0].data["text/html"]

    assert kinds(cells["resumed"]) == ["display_data", "execute_result"]
    bar, result = (each.data["text/html"] for each in cells["resumed"].outputs)
    assert client.updates["resumed"] > 1
    assert '<progress value="1.000"' in bar
    assert "9 finished" in bar
    assert sweep.best["config_id"] not in bar
    assert result == sweep._repr_html_()
    assert sweep.complete
    assert set(sweep.runs["resumed"]) == {"exactly"}

    for name in ("plot", "plot after pyplot"):
        assert kinds(cells[name]) == ["execute_result"]
        assert "image/png" in cells[name].outputs[0].data
    assert kinds(cells["unshown plot"]) == []
