"""Ids, defaults and accepted settings are those of the first release."""

import json
import re

import pytest

from packtune.engines.routing import Router
from packtune.envs.inspection.catalog import EnvCatalog
from packtune.errors import BadInput
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.parameter import Role, shape
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.values import Flag
from packtune.search_spaces.expansion import expand
from packtune.search_spaces.parts import AlgorithmPart
from packtune.search_spaces.reading.validation import SpecReader, load_spec
from packtune.search_spaces.space import Space
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
from tests.helpers import EXAMPLES, tiny
from tests.release.samples import pinned


@pytest.mark.parametrize(
    ("example", "runs"), pinned("example-ids").items(), ids=pinned("example-ids")
)
@pytest.mark.usefixtures("in_tmp_path")
def test_an_examples_ids(example, runs):
    found = prepare(EXAMPLES / example).runs
    assert [[r.config.config_id, r.config.engine.name, r.seed, r.run_id] for r in found] == runs


@pytest.mark.parametrize(
    ("algorithm", "defaults"), pinned("defaults").items(), ids=pinned("defaults")
)
def test_no_parameter_has_gone_and_no_default_has_changed(algorithm, defaults):
    """As text, since 1 and 1.0 would be hashed differently."""
    kind = ALGORITHMS[algorithm]
    in_ids = {**kind.defaults(), **kind.first_defaults}
    assert repr({name: in_ids[name] for name in defaults}) == repr(defaults)
    assert {kind.role(name) for name in kind.first_defaults} <= {Role.RESERVATION}


def test_cuda_graphs_keeps_its_ids():
    ids = [
        prepare(tiny({"cuda_graphs": {"grid": [x]}})).configs[0].config_id for x in (False, "auto")
    ]
    assert ids[0] == prepare(tiny()).configs[0].config_id != ids[1]


@pytest.mark.parametrize("defaults", [1, 2])
def test_only_a_stored_sweep_may_turn_off_cuda_graphs_on_rllib(defaults):
    reader = SpecReader(spec := tiny({"cuda_graphs": False}, engine="rllib"))
    (config,) = prepare_spec(reader.spec.under_defaults(defaults), reader.document).configs
    assert not config.refusals
    assert prepare(spec, may_have_folder=True).warnings
    assert config.config_id == prepare(tiny(engine="rllib")).configs[0].config_id
    with pytest.raises(BadInput, match=r"params\.cuda_graphs: has no effect.* Delete it"):
        prepare(spec)


def test_each_parameter_alone_gives_the_same_id_and_engine_and_is_not_newly_refused():
    for case, (config_id, engine, was_refused) in pinned("parameter-ids").items():
        algorithm, name, value = re.split("[ =]", case, maxsplit=2)
        params = {name: {"grid": [json.loads(value)]}}
        spec = load_spec(
            {
                "env": "Pendulum-v1",
                "algorithm": algorithm,
                "params": params,
                "stop": {"steps": 1000},
            }
        )
        (envs := EnvCatalog(spec)).examine_first()
        (config,) = expand(
            Space(spec, lambda part, e=envs: AlgorithmPart(part, e, Router("auto", 1), None))
        )
        assert (config.config_id, config.engine.name) == (config_id, engine), case
        assert was_refused or not config.refusals, case


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "names"), pinned("rllib-settings").items(), ids=pinned("rllib-settings")
)
def test_every_rllib_setting_that_was_accepted_still_is(algorithm, names):
    from packtune.engines.rllib.settings import blank_config, setting_fault

    values = vars(blank_config(algorithm)) | {"model_config": {}, "replay_buffer_config": {}}
    assert [name for name in names if setting_fault(algorithm, name, values[name])] == []


@pytest.mark.slow
def test_a_new_parameter_leaves_an_rllib_setting_of_its_name_valid(monkeypatch):
    class Later(PPOParams):
        shuffle_batch_per_epoch: Flag = shape(True, "A parameter that a later release adds.")

    spec = tiny(rllib={"shuffle_batch_per_epoch": False})
    before = prepare(spec).configs[0].config_id
    monkeypatch.setitem(ALGORITHMS, "PPO", Later)
    assert prepare(spec).configs[0].config_id == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "names"), pinned("rllib-settings").items(), ids=pinned("rllib-settings")
)
def test_every_rllib_setting_that_was_refused_still_is_and_none_of_them_is_listed(algorithm, names):
    from packtune.engines.rllib.effects import EFFECTS
    from packtune.engines.rllib.settings import blank_config, setting_fault

    # The release accepted these two as well. Their defaults are classes, so the pin lacks them.
    accepted = {*names, "callbacks_class", "stats_cls_lookup"}
    refused = {n: value for n, value in vars(blank_config(algorithm)).items() if n not in accepted}
    assert [n for n, value in refused.items() if not setting_fault(algorithm, n, value)] == []
    listed = {n.partition(".")[0] for n, each in EFFECTS.items() if algorithm in each.algorithms}
    assert listed <= set(names)
