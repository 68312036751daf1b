"""What a `Sweep`, a plan and progress show in a cell. tests/commands has a test with a kernel."""

import html
import io
import pickle
import re
from types import SimpleNamespace

import pytest
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

import packtune
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.cli.frontend import NotebookProgress
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.jobs import Job
from tests.helpers import scripted, tiny, write_manifest

RATES = [0.0001 * count for count in range(1, 14)]
SPEC = tiny({"lr": {"grid": RATES}}, seeds=3, checks={"reward": 500})


def rising(run):
    return [run.params.lr * 1e4 * step + run.seed / 100 for step in (1, 2, 3)]


def shown(value):
    """By MIME type, as a kernel would send it."""
    return DisplayFormatter().format(value)[0]


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return scripted(tmp_path_factory.mktemp("sweep"), SPEC, rising)


def test_a_sweep_shows_the_reports_answer_verdicts_leading_rows_and_curves(sweep):
    markup = shown(sweep)["text/html"]
    assert text_of(markup).count(answer(sweep.internal)) == 1
    assert "PASS runs" in text_of(markup)
    assert "FAIL reward: the best config" in text_of(markup)
    rows = [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr><td>.*", markup)]
    assert rows[:-1] == summary.ranking(sweep.internal, 10)[1]
    assert rows[-1][:2] == ["lr", "yes"]
    assert rows[0][1] == sweep.best["config_id"]
    assert "... and 3 more" in markup
    assert markup.count("data:image/png;base64,iVBOR") == 1
    assert len(markup) < 150_000
    assert not re.search(r"<script|<style|<link|\bid=|color: (?!inherit)", markup)


def test_a_users_text_stays_text(tmp_path):
    name = '<img src=x onerror="alert(1)"> $\\frac{$'
    spec = {"name": name, "script": {"command": ["echo", "{tag}"], "score": "score"}}
    spec |= {"params": {"tag": {"grid": [name, "</table>"]}}}
    markup = scripted(tmp_path, spec, lambda run: [1, 2])._repr_html_()
    assert (markup.count("<img"), markup.count("</table>")) == (1, 1)
    assert f"<td>{name}</td>" in html.unescape(markup)


@pytest.mark.parametrize(
    ("curve", "complete", "said", "has_curves"),
    [
        (None, False, "No config has a result yet.", False),
        (lambda run: "failed", True, "No winner", False),
        (lambda run: [None, None], True, "No winner", False),
        (lambda run: [5] * 12, True, "No winner", True),
        (lambda run: rising(run) if run.seed == 1 else "running", False, "Best so far", True),
    ],
    ids=["empty", "failed", "no episode", "flat", "unfinished"],
)
def test_a_sweep_without_a_final_winner_still_shows(tmp_path, curve, complete, said, has_curves):
    spec = tiny({"lr": {"grid": RATES[:2]}}, seeds=2)
    write_manifest(tmp_path, prepare(spec), complete)
    sweep = scripted(tmp_path, spec, curve, complete) if curve else packtune.load(tmp_path)
    markup = sweep._repr_html_()
    assert text_of(markup).strip().startswith(said)
    assert (sweep.best is None) == (said != "Best so far")
    assert ("<img" in markup) == bool(sweep.plot().axes[0].lines) == has_curves


def test_plot_gives_a_figure_that_shows_and_saves_without_pyplot(sweep):
    figure = sweep.plot()
    assert isinstance(figure, Figure)
    assert figure.canvas.manager is None
    assert [round(line.get_ydata()[-1]) for line in figure.axes[0].lines] == [
        39,
        36,
        33,
        30,
        27,
        24,
    ]
    assert shown(figure).keys() == {"text/plain", "image/png"}
    pickle.loads(pickle.dumps(figure)).savefig(file := io.BytesIO(), format="pdf")
    assert file.getvalue().startswith(b"%PDF")


def test_plot_takes_ids_ranks_a_column_and_an_axis(sweep):
    def ends(*arguments, **options):
        lines = sweep.plot(*arguments, **options).axes[0].lines
        return [line.get_xydata()[-1].round().tolist() for line in lines]

    assert ends(sweep.best["config_id"]) == ends(1) == [[3000, 39]]
    assert ends(sweep.configs["config_id"][-2:], by="seconds") == [[3, 6], [3, 3]]
    assert ends([2], "episodes") == [[3000, 180]]
    for options in ({"configs": 14}, {"column": "scor"}, {"by": "step"}):
        with pytest.raises(packtune.BadInput):
            sweep.plot(**options)


def test_a_plan_shows_as_the_command_prints_it():
    plan = packtune.plan(SPEC, cpus=4)
    assert shown(plan) == {"text/plain": str(plan)}


def test_progress_is_one_output_whose_text_is_escaped_and_masked():
    params = {"tag": {"grid": ["<b>", "<i>"]}, "password": "open sesame"}
    script = {"command": ["echo", "{params}"], "score": "score"}
    prepared = prepare({"script": script, "params": params, "stop": {"steps": 100}})
    sent, (first, second) = [], prepared.runs

    def publish(data, transient, update):
        sent.append((data["text/html"], transient["display_id"], update))

    shell = SimpleNamespace(display_pub=SimpleNamespace(publish=publish))
    progress = NotebookProgress(io.StringIO(), prepared.spec, shell)
    progress.recall([], {}, planned=2)
    progress.expect([Job(run, prepared.spec.stop) for run in prepared.runs])
    progress.update({first.key: {"status": "running", "steps": 50, "score": 7}})
    progress.update({second.key: {"status": "failed", "error": "<u>open sesame is wrong"}})
    progress.show(1, list)
    progress.close()
    (start, under_way, end), ids, updates = zip(*sent, strict=True)
    assert (len(set(ids)), updates) == (1, (False, True, True))
    assert 'value="0.000"' in start
    assert 'value="0.750"' in under_way
    assert "tag &lt;b&gt;, score 7" in under_way
    assert "score 7" not in end
    assert re.search(r"1 run failed: &lt;u&gt;\*\*\*\w+ is wrong", end)
