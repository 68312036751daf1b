"""The search methods that a spec may name, and the reading of their keys."""

from pydantic import ValidationError

from packtune.errors import not_one_of
from packtune.hyperparameters.values import respelt_as
from packtune.search_spaces.reading.document import Remark, explain
from packtune.search_spaces.reading.validation import unknown_keys
from packtune.search_spaces.schema.sections import Search
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.auto.method import AutoSearch
from packtune.sweeps.searches.base import SearchMethod
from packtune.sweeps.searches.listed import GridSearch, RandomSearch
from packtune.sweeps.searches.optuna_search import OptunaSearch
from packtune.sweeps.searches.pbt import PopulationBasedTraining

SEARCH_METHODS: dict[str, type[SearchMethod]] = {
    "auto": AutoSearch,
    "grid": GridSearch,
    "random": RandomSearch,
    "optuna": OptunaSearch,
    "pbt": PopulationBasedTraining,
}
# Stored and exported specs may list all methods' keys. Those have these four, and these defaults.
_ALWAYS_LISTED = {"sampler", "batch", "overlap", "halving"}
_LISTED = {"sampler": "tpe", "batch": 8, "population": 8}


def search_for(prepared: PreparedSweep, ledger: Ledger) -> SearchMethod:
    """Create the search that the spec's `search.method` names."""
    return SEARCH_METHODS[prepared.spec.search.method](prepared, ledger)


def read_search(search: Search) -> tuple[Search | None, list[Remark]]:
    """Validate a `search` section against its method's `keys`.

    Returns it as an instance of those, or None if it cannot be one, and all its faults.
    """
    if search.method not in SEARCH_METHODS:
        return None, [(("search", "method"), not_one_of(search.method, SEARCH_METHODS))]
    keys, given = SEARCH_METHODS[search.method].keys, search.model_dump()
    faults: list[Remark] = []
    lists_all = given.keys() >= _ALWAYS_LISTED
    for key in [key for key in given if key not in keys.model_fields]:
        owners = [name for name, each in SEARCH_METHODS.items() if key in each.keys.model_fields]
        # Another method's key may be there if it asks for nothing, or if no user has chosen it.
        if owners and (value := given.pop(key)) and not (lists_all and value == _LISTED.get(key)):
            methods = " or ".join(f"'method: {name}'" for name in owners)
            faults.append((("search", key), f"needs {methods}"))
    faults += unknown_keys(("search",), keys, given)
    known = {key: value for key, value in given.items() if key in keys.model_fields}
    try:
        return keys.model_validate(respelt_as(keys, known)), faults
    except ValidationError as error:
        return None, faults + explain(error, ("search",))
