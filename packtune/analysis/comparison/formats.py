"""Renders a comparison as terminal text, Markdown, LaTeX, CSV or a figure."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from packtune.analysis.comparison.figure import draw_comparison
from packtune.analysis.comparison.notes import notes
from packtune.analysis.comparison.table import ALL_ENVS, DIFFERENCE, PROBABILITY
from packtune.analysis.comparison.terms import Terms
from packtune.analysis.display import Grid, cell, first_few, grid, numbers, printable, ranges
from packtune.analysis.report.curves import FIGURE_FORMATS, PRINT_DPI, as_file
from packtune.analysis.report.writing import as_csv, as_markdown, as_text, escaped, joined

_LATEX = {
    **{each: f"\\{each}" for each in "&%$#_{}"},
    # After the end of a row, these would be read as its options.
    **{each: f"{{{each}}}" for each in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': "''",
}


def render(terms: Terms, frame: pd.DataFrame, format: str) -> bytes:
    """Render the `frame` that `comparison_frame` built under these terms."""
    if format in FIGURE_FORMATS:
        return as_file(draw_comparison(terms, frame), format, PRINT_DPI)
    if format == "csv":
        return as_csv(frame).encode()
    return (WITH_NOTES[format](terms, frame) + "\n").encode()


def _signed(value: float) -> str:
    return ("+" if value > 0 else "") + numbers([value])[0]


def _answer(row: Mapping[str, Any]) -> str:
    """One folder's result in a sentence, such as 'a is better than the baseline, b: ...'."""
    value, low, high = (row[name] for name in DIFFERENCE)
    verdict = "cannot be told from"
    if low > 0 or high < 0:
        verdict = "is better than" if (value > 0) == row["higher_is_better"] else "is worse than"
    spread = "with too few seeds for an interval"
    spread = spread if pd.isna(low) else f"95% interval {ranges([low], [high])[0]}"
    return printable(
        f"{row['label']} {verdict} the baseline, {row['baseline']}: the difference in "
        f"{row['objective']} is {_signed(value)} ({spread})."
    )


def _answers(terms: Terms, frame: pd.DataFrame) -> list[str]:
    return list(map(_answer, frame[: len(terms.entries) - 1].to_dict("records")))


def _with_intervals(texts: list[str], lows: pd.Series, highs: pd.Series) -> list[str]:
    pairs = zip(texts, ranges(lows, highs), strict=True)
    return [text if interval == "-" else f"{text} ({interval})" for text, interval in pairs]


def _folder_cells(rows: pd.DataFrame) -> list[str]:
    pairs = rows[["label", "baseline"]].to_numpy()
    return [cell(label) + (" (baseline)" if label == baseline else "") for label, baseline in pairs]


def _results(rows: pd.DataFrame) -> Grid:
    first, (lead, *ends) = rows.iloc[0], (rows[name] for name in DIFFERENCE)
    chance, *chance_ends = (rows[name].round(2) for name in PROBABILITY)
    kinds = rows["held_out"].map({True: "held-out", False: "of the search"})
    title = first["objective"] + ("" if first["higher_is_better"] else ", lower is better")
    is_of_one = first["env"] == ALL_ENVS or rows["env"].nunique() == 1
    return grid(
        ({} if is_of_one else {"env": list(map(cell, rows["env"]))})
        | {
            "sweep": _folder_cells(rows),
            printable(title): _with_intervals(numbers(rows["value"]), rows["low"], rows["high"]),
            "seeds": [f"{n} {kind}" for n, kind in zip(rows["seeds"], kinds, strict=True)],
            "minus baseline": _with_intervals(list(map(_signed, lead)), *ends),
            "P(improvement)": _with_intervals(numbers(chance), *chance_ends),
        }
    )


def _budgets(folders: pd.DataFrame) -> Grid:
    rows = [
        {"sweep": label, "phase": title}
        | {"configs": cell(row[f"{phase}_configs"]), "runs": cell(row[f"{phase}_runs"])}
        | {"env steps": cell(row[f"{phase}_steps"])}
        | {"core seconds": numbers([row[f"{phase}_core_seconds"]])[0]}
        | {"GPU seconds": numbers([row[f"{phase}_gpu_seconds"] or float("nan")])[0]}
        for label, row in zip(_folder_cells(folders), folders.to_dict("records"), strict=True)
        for phase, title in (("search", "search"), ("confirm", "confirmation"))
        if row[f"{phase}_runs"]
    ]
    return grid({name: [row[name] for row in rows] for name in rows[0]})


def _tables(terms: Terms, frame: pd.DataFrame) -> Iterator[tuple[str, Grid]]:
    folders, on_envs = frame[: len(terms.entries)], frame[len(terms.entries) :]
    where = f" on {first_few(terms.envs)}" if any(terms.envs) else ""
    title = f"Each winner{where}: interquartile mean over seeds (95% interval)"
    yield printable(title), _results(folders)
    if len(on_envs):
        yield "Each env", _results(on_envs)
    winners = {"sweep": _folder_cells(folders)}
    winners["steps a run"] = [cell(round(steps)) for steps in folders["steps"]]
    yield "The winners", grid(winners | {"settings": list(map(cell, folders["settings"]))})
    yield "Tuning budget", _budgets(folders)


def _terminal(terms: Terms, frame: pd.DataFrame) -> str:
    tables = ([f"{title}:", *as_text(each)] for title, each in _tables(terms, frame))
    return joined([_answers(terms, frame), next(tables), notes(terms, frame), *tables])


def _markdown(terms: Terms, frame: pd.DataFrame) -> str:
    def listed(lines: list[str]) -> list[str]:
        # A label that begins a line must not begin a list of its own.
        texts = (escaped(each.lstrip()) for each in lines)
        return ["- " + re.sub(r"^(\d*)([-+.)]) ", r"\1\\\2 ", each) for each in texts]

    tables = (
        [f"## {escaped(title)}\n", *as_markdown(each)] for title, each in _tables(terms, frame)
    )
    answers, remarks = listed(_answers(terms, frame)), listed(notes(terms, frame))
    return joined([answers, next(tables), remarks, *tables])


def _for_latex(text: str) -> str:
    """Escape text. A minus sign is set as one, and two hyphens do not become a dash."""
    text = re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", text)


def _latex(terms: Terms, frame: pd.DataFrame) -> str:
    """A float for each table. The first has the notes beneath it."""
    floats: list[list[str]] = []
    remarks = " ".join(map(_for_latex, notes(terms, frame)))
    kinds = dict.fromkeys(("env", "sweep", "phase"), "l") | {"settings": r"p{0.55\linewidth}"}
    for title, (header, rows) in _tables(terms, frame):
        head, *body = (" & ".join(map(_for_latex, row)) + r" \\" for row in (header, *rows))
        below = [rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {remarks}}}"]
        floats.append(
            [
                *(r"\begin{table}", r"\centering\small", rf"\caption{{{_for_latex(title)}.}}"),
                rf"\begin{{tabular}}{{{''.join(kinds.get(each, 'r') for each in header)}}}",
                *(r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
                *(below if remarks and not floats else []),
                r"\end{table}",
            ]
        )
    comments = [r"Needs \usepackage{booktabs}.", *_answers(terms, frame)]
    return joined([[f"% {each}" for each in comments], *floats])


WITH_NOTES = {"table": _terminal, "markdown": _markdown, "latex": _latex}
"""The formats that are text, and so hold the notes."""
