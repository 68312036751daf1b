"""The HTML report in a real browser, at the width of a desktop and of a phone."""

import re

import pytest

import packtune
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.report.page.data import page_data
from tests.analysis.browser import CHROMIUM, DESKTOP, PHONE, chromium, opened, resize, swipe_up
from tests.helpers import BY_SCORE, DATA, probe, render, scripted, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"),
]
HOSTILE = "</script><img src=x onerror=console.error(1)> %{y} a-long-value-" + "x" * 60
ROWS = "#ranking > tbody > tr:has(input)"
CURVES = "#curves .js-plotly-plot"
ENVS = ["CartPole-v1", "Acrobot-v1"]


def curve(run):
    """The rate decides the rank. One seed of the lowest rate diverges."""
    if run.params.lr == 1 and run.seed == 2 and run.params.env_config["fault"] == "none":
        return "diverged"
    bonus = 0.5 if run.params.env_config["fault"] == HOSTILE else 0
    return [0, run.params.lr / 2, run.params.lr + bonus + run.seed / 100]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    params = {"lr": {"grid": list(range(1, 31))}, "env_config.fault": {"grid": ["none", HOSTILE]}}
    spec = tiny(
        params, env=probe("Faulty"), name=HOSTILE, seeds=3, checks={"reward": 99}, search=BY_SCORE
    )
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


@pytest.fixture(scope="module")
def wide_sweep(tmp_path_factory):
    """It searches many parameters, gamma last, and its runs overshoot their budget."""
    alike = {"train_batch_size": 128, "num_epochs": 2, "clip_param": 0.2}
    params = {name: {"grid": [value]} for name, value in alike.items()}
    params |= {"gamma": {"grid": [0.9, 0.99]}, "lr": {"grid": [0.1, 0.10000001, 0.2, 0.3]}}

    def curve(run):
        if (run.params.lr, run.params.gamma, run.seed) == (0.2, 0.9, 3):
            return "failed"
        end = 100 * run.params.lr * run.params.gamma * len(run.env.reference) + run.seed
        return [0, end / 2, end]

    spec = tiny(params, env=ENVS, name="a/" + "long" * 70, seeds=3, stop={"steps": 2500})
    return scripted(tmp_path_factory.mktemp("wide"), spec, curve)


@pytest.fixture(scope="module")
def wide_page(browser, wide_sweep, tmp_path_factory):
    path = tmp_path_factory.mktemp("wide_page") / "report.html"
    path.write_bytes(render(wide_sweep, "html"))
    return opened(browser, path, DESKTOP, has_touch=True)


@pytest.fixture
def wide(wide_page):
    """One page for many tests, since opening it is most of their time."""
    yield wide_page
    resize(wide_page, DESKTOP["width"])
    wide_page.evaluate(
        """() => {
            for (const each of document.querySelectorAll("[aria-expanded=true]")) each.click();
            for (const form of document.forms) {
                form.reset();
                for (const kind of ["input", "change"]) form.dispatchEvent(new Event(kind));
            }
        }"""
    )
    assert wide_page.errors == []


def tick_only(page, *wanted):
    page.locator(f"{ROWS} input").evaluate_all(
        """(boxes, wanted) => boxes
            .filter(box => box.checked !== wanted.includes(+box.value + 1))
            .forEach(box => box.click())""",
        list(wanted),
    )


def axis_range(chart, axis="yaxis"):
    return chart.evaluate("(each, axis) => each._fullLayout[axis].range", axis)


def overflowing(page):
    """What reaches past the window."""
    return page.evaluate(
        """() => [...document.querySelectorAll("body > *, figure, .main-svg, td, select, button")]
            .filter(each => each.getBoundingClientRect().right > innerWidth + 1)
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


@pytest.mark.long_except("phone")
def test_the_answer_leads_and_a_row_opens_to_a_spec_of_that_config(page, sweep, tmp_path):
    assert page.inner_text("h1") == HOSTILE
    assert page.inner_text("h1 + p").startswith(
        f"Best: lr 30, env_config.fault {HOSTILE}, a clear win. Its score is 30.52"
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


@pytest.mark.long_except("desktop")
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


@pytest.mark.long_except("desktop")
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


@pytest.mark.long
def test_a_figure_is_saved_with_its_legend(browser, report):
    page = opened(browser, report, PHONE)
    for format, start in [("PNG", b"\x89PNG"), ("SVG", b"<svg")]:
        with page.expect_download() as saved:
            page.locator("#curves").get_by_text(f"Save {format}").click()
        content = saved.value.path().read_bytes()
        assert (content[:4], page.errors) == (start, [])
    assert (b"2. lr 30" in content, b"<img" in content) == (True, False)


@pytest.mark.long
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


@pytest.mark.long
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
    monkeypatch.setattr("packtune.analysis.report.page.data.CURVE_BYTES", 40_000)
    monkeypatch.setattr("packtune.analysis.report.page.data._LEADING_RUNS", 2)
    curves = page_data(scripted(tmp_path, tiny(seeds=40), lambda run: list(range(400))).internal)[
        "curves"
    ]
    assert curves["counts"][0] > curves["counts"][-1] > 20
    assert sum(len(text) for each in curves["columns"].values() for text in each.values()) <= 40_000


def test_charts_keep_their_height_when_the_window_changes_after_a_control(wide):
    heights = "all => all.map(each => each.clientHeight)"
    before = wide.locator(".js-plotly-plot").evaluate_all(heights)
    wide.select_option("#by", "seconds")
    resize(wide, 1000)
    assert wide.locator(".js-plotly-plot").evaluate_all(heights) == before
    assert wide.locator(f"{CURVES} .main-svg").first.bounding_box()["height"] == before[0] > 300


def test_a_finger_scrolls_over_a_chart_and_a_mouse_zooms_it(wide):
    tick_only(wide, 1)
    resize(wide, PHONE["width"])
    for chart in (wide.locator("#parameters .js-plotly-plot").last, wide.locator(CURVES)):
        before = axis_range(chart)
        assert swipe_up(wide, chart) > 30
        assert axis_range(chart) == before
    box = chart.bounding_box()
    wide.mouse.move(box["x"] + 120, box["y"] + 150)
    wide.mouse.down()
    wide.mouse.move(box["x"] + 220, box["y"] + 250, steps=2)
    wide.mouse.up()
    assert axis_range(chart) != before


def test_no_table_is_cut_off_at_any_width(wide):
    wide.locator(ROWS).first.locator("button").first.click()
    layouts = set()
    for width in (721, 925, 1100, 1280):
        resize(wide, width)
        cut = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
        assert (width, wide.locator(".scroll").evaluate_all(cut)) == (width, 0)
        layouts.add(wide.evaluate("getComputedStyle(document.querySelector('#ranking')).display"))
    assert layouts == {"block", "table"}


def test_after_back_the_controls_say_what_is_shown(wide):
    tick_only(wide, 2, 7)
    wide.select_option("#column", "episodes")
    wide.select_option("#seeds", "2")
    wide.fill("#find", "7")
    wide.goto("about:blank")
    wide.go_back()
    wide.wait_for_selector("body[data-drawn]")
    drawn = [each[0] for each in lines(wide)]
    assert wide.text_content("#curves .ytitle") == wide.input_value("#column")
    assert ("seed 2" in drawn[0]) == (wide.input_value("#seeds") == "2")
    assert (len(ranks(wide)) == 8) == (wide.input_value("#find") == "")
    wide.fill("#find", "")
    ticked = wide.locator(f"{ROWS}:has(:checked) td[data-title=rank]").all_inner_texts()
    assert ticked == [each.partition(".")[0] for each in drawn]


def test_an_opened_row_has_the_values_that_the_ranking_counts(wide, wide_sweep):
    wide.locator(ROWS).first.locator("button").first.click()
    best, title = wide_sweep.configs.iloc[0], objective_of(wide_sweep.internal.spec).label

    def of_seeds(env, title):
        cells = wide.locator(f"td.opened tr:has-text('{env}') td[data-title='{title}']")
        return sorted(map(float, cells.all_inner_texts()))

    for env in ENVS:
        assert of_seeds(env, title)[1] == pytest.approx(best[f"envs.{env}"], rel=1e-3)
        last = 100 * best["lr"] * best["gamma"] * len(env) + 2
        assert of_seeds(env, "score at last iteration")[1] == pytest.approx(last, rel=1e-3)


def test_each_seed_has_a_line_of_its_own_and_a_key_names_it(wide):
    tick_only(wide, *range(1, 9))
    wide.select_option("#seeds", "each")
    looks = wide.locator(CURVES).evaluate(
        """chart => chart.data.filter(each => each.name)
            .map(each => [each.line.color, each.line.dash, each.marker.symbol].join())"""
    )
    assert len(set(looks)) == len(looks) == 8 * 3 - 1
    tick_only(wide, 1)
    dashes = "all => all.map(each => getComputedStyle(each).strokeDasharray)"
    drawn = wide.locator("#curves .js-line").evaluate_all(dashes)
    assert len(set(drawn)) == 3
    assert wide.locator("#key line").evaluate_all(dashes) == drawn
    assert re.findall(r"seed \d", wide.inner_text("#key")) == ["seed 1", "seed 2", "seed 3"]


def test_labels_tell_all_configs_apart(wide):
    tick_only(wide, *range(1, 9))
    legend = wide.locator("#profiles .legendtext").all_text_contents()
    for labels in ([each[0] for each in lines(wide)], legend):
        assert len({each.partition(". ")[2] for each in labels}) == len(labels) > 1
    assert "lr 0.10000001" in wide.inner_text("#chosen")


def test_an_empty_chart_says_why(wide, wide_sweep):
    tick_only(wide)
    assert "Tick a config" in wide.inner_text("#curves")
    tick_only(wide, int(wide_sweep.configs["broken"].idxmax()) + 1)
    assert not wide.locator("#curves [role=status]").is_visible()
    wide.select_option("#seeds", "3")
    assert "no values of score" in wide.inner_text("#curves")


def test_a_value_that_never_changes_has_an_axis_of_its_own_size(wide):
    chart = wide.locator("#parameters .js-plotly-plot", has_text="clip_param")
    low, high = axis_range(chart, "xaxis")
    assert 0 < low < 0.2 < high < 0.4


def test_digits_find_a_rank_and_the_ids_that_start_with_them(wide, wide_sweep):
    ids = list(wide_sweep.configs["config_id"])
    digits = max((re.match(r"\d{0,5}", each)[0] for each in ids), key=len)
    for wanted in (digits, digits[:1], "8"):
        wide.fill("#find", wanted)
        found = [r for r, each in enumerate(ids, 1) if each.startswith(wanted) or str(r) == wanted]
        assert ranks(wide) == found != []
    assert digits


def test_a_failure_names_its_config(wide, wide_sweep):
    (broken,) = wide_sweep.configs.query("broken > 0")["config_id"]
    line = wide.locator("li", has_text="scripted to be failed").inner_text()
    assert all(each in line for each in (broken, "gamma 0.9", "lr 0.2"))


def test_each_figure_is_saved_under_a_name_of_its_own(wide):
    def save(figure):
        with wide.expect_download() as saved:
            figure.get_by_text("Save SVG").dispatch_event("click")
        return saved.value.suggested_filename

    tick_only(wide, 1)
    curves = wide.locator("#curves")
    names = [save(wide.locator("#parameters figure", has_text=n)) for n in ("gamma", "lr")]
    names.append(save(curves))
    wide.select_option("#env", label=ENVS[1])
    names.append(save(curves))
    tick_only(wide, 2)
    names.append(save(curves))
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[\w.-]{1,200}\.svg", each) for each in names)
    assert all(part in name for part, name in zip(["gamma", "lr", *ENVS], names, strict=False))


@pytest.mark.usefixtures("without_ray")
@pytest.mark.long
def test_a_members_spec_repeats_its_schedule_and_a_flat_one_can_be_read(browser, tmp_path):
    search = {"method": "pbt", "population": 2, "interval": 128}
    params = {"lr": {"loguniform": [1e-4, 0.1]}, "entropy_coeff": {"choice": [3e-4]}}
    spec = tiny(params, search=search, stop={"steps": 384, "window": 3}, loggers=[])
    sweep = packtune.run(spec, tmp_path / "first", cpus=1)
    (tmp_path / "report.html").write_bytes(render(sweep, "html"))
    page = opened(browser, tmp_path / "report.html", DESKTOP)
    low, high = axis_range(page.locator("#schedule .js-plotly-plot", has_text="entropy_coeff"))
    assert 0 < low < 3e-4 < high < 6e-4
    member, schedule = max(sweep.runs[["config_id", "schedule"]].values, key=lambda r: len(r[1]))
    page.get_by_role("button", name=member).click()
    page.get_by_role("button", name="Copy the population's spec").click()
    (tmp_path / "spec.yaml").write_text(text := page.evaluate("getSelection().toString()"))
    stated = [float(each) for each in re.findall(r"(?m)^# .*from step .* lr (\S+)$", text)]
    assert stated == [each["values"]["lr"] for each in schedule] != stated[:1]
    again = packtune.run(tmp_path / "spec.yaml", tmp_path / "again", cpus=1)
    same = ["config_id", "schedule", "fingerprint"]
    assert (again.runs[same].equals(sweep.runs[same]), page.errors) == (True, [])
