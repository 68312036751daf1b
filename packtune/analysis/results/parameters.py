"""Builds the frame `Sweep.parameters`, from each parameter's effect and its importance."""

import numpy as np
import pandas as pd

from packtune.analysis.results.effects import NOT_SHOWN, TOO_FEW, Effect, effects
from packtune.analysis.results.importance import importance_table
from packtune.analysis.results.loading import Results
from packtune.analysis.results.widening import widened
from packtune.search_spaces.schema.axes import LISTS

_COLUMNS = ["matters", "best", "good_low", "good_high", "good_options", "edge", "widened"]
_COLUMNS += ["importance", "importance_low", "importance_high"]


def parameter_frame(results: Results) -> pd.DataFrame:
    """A row for each searched parameter, the most important first."""
    found, spec, rows = effects(results), results.spec, {}
    for name, share, low, high in importance_table(results).itertuples():
        effect, axis = found.of.get(name, Effect(TOO_FEW)), spec.params[name]
        matters = TOO_FEW if effect.matters == NOT_SHOWN and np.isnan(share) else effect.matters
        ends = [effect.good[0], effect.good[-1]] if effect.good and axis.is_ordered else [None] * 2
        options = list(effect.good) if effect.good and axis.form in LISTS else None
        line = widened(spec, name, effect.edge) if effect.edge else None
        edge = line and ("high" if effect.edge > 0 else "low")
        rows[name] = [matters, found.best.get(name), *ends, options, edge, line, share, low, high]
    frame = pd.DataFrame(list(rows.values()), list(rows), _COLUMNS, object)
    frame = frame.astype(dict.fromkeys([*_COLUMNS[2:4], *_COLUMNS[-3:]], float))
    frame.attrs["margin"] = found.margin
    return frame.rename_axis("parameter")
