"""The search methods that a spec may name."""

from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.base import SearchMethod
from packtune.sweeps.searches.listed import GridSearch, RandomSearch
from packtune.sweeps.searches.optuna_search import OptunaSearch
from packtune.sweeps.searches.pbt import PopulationBasedTraining

SEARCH_METHODS: dict[str, type[SearchMethod]] = {
    "grid": GridSearch,
    "random": RandomSearch,
    "optuna": OptunaSearch,
    "pbt": PopulationBasedTraining,
}


def search_for(prepared: PreparedSweep, ledger: Ledger) -> SearchMethod:
    """Create the search that the spec's `search.method` names."""
    return SEARCH_METHODS[prepared.spec.search.method](prepared, ledger)
