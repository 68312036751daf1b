"""Where `method: auto` begins: at the user's guesses, earlier sweeps' winners and the preset."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from packtune.analysis.model.beliefs import coordinates_of
from packtune.search_spaces.expansion import sample_near, unset_values
from packtune.search_spaces.schema.spec import FirstGuess
from packtune.search_spaces.space import Space


class Guesses(NamedTuple):
    """The `samples` to try before all others. The model expects most of the `first`."""

    samples: list[dict[str, Any]]
    first: FirstGuess


def guesses_for(space: Space, winners: Sequence[dict[str, float]]) -> Guesses:
    """`winners` are positions. A preset that the ranges do not hold is moved into them."""
    spec, unset, coordinates = space.spec, unset_values(space), coordinates_of(space.spec)
    learnt = [{n: coordinates.axes[n].at(at) for n, at in each.items()} for each in winners]
    known = [unset | each for each in (*spec.search.try_first, *learnt, {})]
    samples = [sample_near(spec, each) for each in known if each]
    held = (n for n in sample_near(spec, {}) if n in known[0] and spec.params[n].holds(known[0][n]))
    position = {name: coordinates.axes[name].quantile(known[0][name]) for name in held}
    on_grid = {
        n: a.nearest(unset.get(n, math.nan)) for n, a in spec.params.items() if a.form == "grid"
    }
    is_preset = bool(unset) and samples[-1] | on_grid == unset
    point = samples[-1 if is_preset else 0] | on_grid if samples else None
    baseline = point and space.config(point)
    name = baseline.config_id if baseline and not baseline.refusals else None
    return Guesses(samples, FirstGuess(position, name, is_preset))
