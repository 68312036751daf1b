"""The HTML report in a real browser, at the width of a desktop and of a phone."""

import pytest

import packtune
from packtune.analysis.page_data import page_data
from packtune.analysis.reports import render
from tests.analysis.browser import CHROMIUM, DESKTOP, PHONE, chromium, opened
from tests.helpers import DATA, probe, scripted, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"),
]
HOSTILE = "</script><img src=x onerror=console.error(1)> %{y} a-long-value-" + "x" * 60
ROWS = "#ranking > tbody > tr:has(input)"


def curve(run):
    """The rate decides the rank. One seed of the lowest rate diverges."""
    if run.params.lr == 1 and run.seed == 2 and run.params.env_config["fault"] == "none":
        return "diverged"
    bonus = 0.5 if run.params.env_config["fault"] == HOSTILE else 0
    return [0, run.params.lr / 2, run.params.lr + bonus + run.seed / 100]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    params = {"lr": {"grid": list(range(1, 31))}, "env_config.fault": {"grid": ["none", HOSTILE]}}
    spec = tiny(params, env=probe("Faulty"), name=HOSTILE, seeds=3, checks={"reward": 99})
    return scripted(tmp_path_factory.mktemp("sweep"), spec, curve)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def report(sweep, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_bytes(render(sweep, "html"))
    return path


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def page(request, browser, report):
    page = opened(browser, report, request.param)
    yield page
    assert page.errors == []
    assert overflowing(page) == []
    page.close()


def overflowing(page):
    """What reaches past the window, but for a wide table that scrolls in a wide window."""
    return page.evaluate(
        """() => [...document.querySelectorAll("body > *, figure, .main-svg, td, select, button")]
            .filter(each => each.getBoundingClientRect().right > innerWidth + 1)
            .filter(each => innerWidth < 720 || !each.closest(".scroll"))
            .map(each => each.outerHTML.slice(0, 80))"""
    )


def ranks(page):
    return [int(each) for each in page.locator(f"{ROWS} td[data-title=rank]").all_inner_texts()]


def lines(page):
    """The name, the last x and the last y of each curve."""
    return page.evaluate(
        """() => document.querySelector("#curves .js-plotly-plot").data.filter(each => each.name)
            .map(each => [each.name, each.x.at(-1), Math.round(each.y.at(-1) * 100) / 100])"""
    )


def test_the_answer_leads_and_a_row_opens_to_a_spec_of_that_config(page, sweep, tmp_path):
    assert page.inner_text("h1") == HOSTILE
    assert page.inner_text("h1 + p").startswith(
        f"Best: lr 30, env_config.fault {HOSTILE}. Its score is 30.52"
    )
    assert page.locator("#ranking th.ranked").all_inner_texts() == ["score*"]
    page.locator(ROWS).nth(2).locator("button").click()
    page.get_by_text("Copy as a spec").click()
    assert page.get_by_text("Copied").is_visible()
    (tmp_path / "spec.yaml").write_text(text := page.evaluate("getSelection().toString()"))
    assert "\n  clip_param: 0.3\n" in text
    assert list(packtune.expand(tmp_path / "spec.yaml")["config_id"]) == [
        sweep.configs["config_id"][2]
    ]
    assert overflowing(page) == []
    page.locator(ROWS).nth(2).locator("button").click()
    assert not page.locator("td.opened").count()


def test_any_config_is_drawn_by_seed_column_and_clock(page):
    assert [each[2] for each in lines(page)] == [30.52, 30.02, 29.52, 29.02, 28.52]
    page.get_by_role("button", name="Clear").click()
    page.fill("#find", "17")
    page.get_by_label("Draw rank 17").check()
    ((name, *end),) = lines(page)
    assert (name[:9], end) == ("17. lr 22", [3000, 22.52])
    page.select_option("#seeds", "each")
    assert [(each[0][-6:], each[2]) for each in lines(page)] == [
        ("seed 1", 22.51),
        ("seed 2", 22.52),
        ("seed 3", 22.53),
    ]
    page.select_option("#seeds", "2")
    page.select_option("#column", "episodes")
    page.select_option("#by", "seconds")
    assert [each[1:] for each in lines(page)] == [[3, 180]]
    page.locator("#chosen button").click()
    assert (lines(page), page.get_by_label("Draw rank 17").is_checked()) == ([], False)


def test_filters_and_sorting_lead_to_the_run_that_diverged(page):
    assert ranks(page) == list(range(1, 51))
    page.click("#more")
    assert len(ranks(page)) == 60
    page.get_by_label("lr from").fill("29")
    assert ranks(page) == [1, 2, 3, 4]
    page.get_by_label("env_config.fault").select_option(label="none")
    page.locator("#ranking th").get_by_text("lr", exact=True).click()
    assert (ranks(page), page.inner_text("#count")[:6]) == ([4, 2], "2 of 2")
    page.get_by_label("lr from").fill("")
    page.select_option("#status", "diverged")
    assert ranks(page) == [60]
    page.get_by_role("button", name="1 broke").click()
    cells = page.locator("tr.broken td").all_inner_texts()
    assert cells == ["2", "diverged", "0", "-", "scripted to be diverged"]
    page.locator("td.opened").get_by_role("button", name="3").click()
    assert [each[0] for each in lines(page)] == ["60. lr 1, env_config.fault none, seed 3"]


@pytest.mark.parametrize(("format", "start"), [("SVG", b"<svg"), ("PNG", b"\x89PNG")])
def test_a_figure_is_saved_with_its_legend(browser, report, format, start):
    page = opened(browser, report, PHONE)
    with page.expect_download() as saved:
        page.locator("#curves").get_by_text(f"Save {format}").click()
    content = saved.value.path().read_bytes()
    assert (content[:4], page.errors) == (start, [])
    assert format == "PNG" or (b"2. lr 30" in content and b"<img" not in content)


def test_a_sweep_over_envs_has_each_env_and_a_profile(browser, tmp_path):
    spec = tiny({"lr": {"grid": [1, 2]}}, env=["CartPole-v1", "Acrobot-v1"], seeds=3)
    sweep = scripted(tmp_path, spec, lambda run: [0, run.params.lr * len(run.env.reference)])
    (tmp_path / "report.html").write_bytes(render(sweep, "html"))
    page = opened(browser, tmp_path / "report.html", PHONE)
    assert [each[2] for each in lines(page)] == [22, 11]
    page.select_option("#env", label="Acrobot-v1")
    assert [each[2] for each in lines(page)] == [20, 10]
    assert page.locator("#profiles .scatterlayer .trace").count() == 2
    assert (page.errors, overflowing(page)) == ([], [])


def test_a_real_sweep_has_a_timeline_and_both_checks_can_fail(browser, tmp_path):
    outside = b"<img src='http://127.0.0.1:1/outside.png'><p style='width: 2000px'>wide</p>"
    (tmp_path / "report.html").write_bytes(
        render(packtune.load(DATA / "format-1"), "html") + outside
    )
    page = opened(browser, tmp_path / "report.html", DESKTOP)
    assert "node 0, CPU #1" in page.text_content("#timeline")
    assert (len(page.errors), len(overflowing(page))) == (1, 1)


def test_a_sweep_with_no_runs_opens(browser, tmp_path):
    scripted(tmp_path, tiny(), lambda run: "skipped")
    (tmp_path / "report.html").write_bytes(render(packtune.load(tmp_path), "html"))
    assert opened(browser, tmp_path / "report.html", PHONE).errors == []


def test_the_curves_keep_within_their_part_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr("packtune.analysis.page_data.CURVE_BYTES", 40_000)
    monkeypatch.setattr("packtune.analysis.page_data._LEADING_RUNS", 2)
    curves = page_data(scripted(tmp_path, tiny(seeds=40), lambda run: list(range(400))))["curves"]
    assert curves["counts"][0] > curves["counts"][-1] > 20
    assert sum(len(text) for each in curves["columns"].values() for text in each.values()) <= 40_000
