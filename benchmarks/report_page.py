"""The size of the HTML report of a large sweep, and how soon Chromium has it ready."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from made_up_sweep import write_made_up_sweep
from playwright.sync_api import sync_playwright
from timing import machine, print_table

import packtune
from packtune.analysis.report.formats import render


def seconds_to_open(path: Path) -> tuple[float, float]:
    """Until the ranking and the curves are there, and until every chart is."""
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, began = browser.new_page(), time.perf_counter()
        page.goto(path.as_uri(), wait_until="commit")
        page.wait_for_selector("#curves .scatterlayer .trace")
        usable = time.perf_counter() - began
        page.wait_for_selector("body[data-drawn]")
        return usable, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[1000, 10_000])
    rows = []
    for runs in parser.parse_args().runs:
        with tempfile.TemporaryDirectory() as scratch:
            write_made_up_sweep(Path(scratch), runs)
            began, page = time.perf_counter(), Path(scratch, "report.html")
            page.write_bytes(render(packtune.load(scratch).internal, "html"))
            seconds = time.perf_counter() - began, *seconds_to_open(page)
            rows.append(
                [f"{runs:,}", f"{page.stat().st_size / 1e6:.1f}", *(f"{s:.1f}" for s in seconds)]
            )
    print(machine())
    print_table(["runs", "MB", "seconds to write", "to ranking and curves", "to every chart"], rows)


if __name__ == "__main__":
    main()
