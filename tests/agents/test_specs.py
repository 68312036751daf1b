"""Specs for several agents, from the file to the configs, the plan and what `init` writes."""

from unittest import mock

import pytest

import packtune
from packtune.cli.first_spec import first_spec
from packtune.cli.tuning.command import default_folder
from packtune.cli.tuning.tuned_spec import tuned_spec
from packtune.cluster.upload import user_files
from packtune.envs.inspection import catalog
from packtune.errors import BadInput
from packtune.provenance.code_hashes import UserCode
from packtune.resources.bundles import engine_footprint
from packtune.resources.machines.nodes import this_machine
from packtune.resources.run_time import modelled_time
from packtune.search_spaces.reading.validation import load_spec
from packtune.sweeps.preparation.preparing import prepare

DUEL, TIMED, UNLIKE = (f"tests.agent_envs:{name}" for name in ("Duel", "Timed", "Unlike"))
BOTH, BY_ONE = {"both": ["one", "two"]}, {"objective": "metrics.one"}


@pytest.fixture(autouse=True, scope="module")
def examine_each_env_once():
    found, examine = {}, catalog.examine

    def remembered(env, *arguments):
        if env.reference not in found:
            found[env.reference] = examine(env, *arguments)
        return found[env.reference]

    with mock.patch.object(catalog, "examine", remembered):
        yield


def spec_of(env, params=None, **keys):
    return {"env": env, "stop": {"steps": 10_000}, "params": params or {}} | keys


def config_of(env, params=None, overrides=(), **keys):
    (config,) = prepare(spec_of(env, params, **keys), overrides).configs
    return config


def test_a_grouping_has_one_id_however_it_is_written():
    by_set = ["agents={both: [one, two]}"], ["agents.both=[one, two]"]
    ids = {config_of(TIMED, overrides=each).config_id for each in by_set}
    ids |= {config_of(TIMED, {"agents": each}).config_id for each in (BOTH, {"value": BOTH})}
    assert len(ids) == 1
    usual = {config_of(TIMED, each).config_id for each in ({}, {"agents": None})}
    assert usual == {config_of(TIMED, {"agents": {"two": "two", "one": "one"}}).config_id} != ids


def test_each_config_records_its_own_groups():
    spec = spec_of(TIMED, {"agents": {"grid": ["Shared", "each", BOTH]}})
    configs = prepare(spec).configs
    assert [[(m.name, m.reduce, m.agents) for m in c.env.metrics] for c in configs] == [
        [("shared", "sum", (0, 1))],
        [("one", "sum", (0,)), ("two", "sum", (1,))],
        [("both", "sum", (0, 1))],
    ]
    assert len({each.shape for each in configs}) == 3
    assert load_spec(load_spec(spec).written()) == load_spec(spec)
    plan = packtune.plan(spec, cpus=2)
    assert plan.groups[1:] == [{"one": ["one"], "two": ["two"]}, BOTH]
    assert "a run trains 1 policy: both (one, two)" in str(plan)


def test_a_groups_return_can_be_the_objective_of_a_game():
    config = config_of(DUEL, search={"objective": "metrics.b"})
    assert [(each.name, each.agents) for each in config.env.metrics] == [("a", (0,)), ("b", (1,))]
    assert config.params.action_mask


def test_the_pool_can_be_searched_and_is_a_shape():
    spec = spec_of(DUEL, {"self_play.pool": {"grid": [0, 16]}}, self_play=True)
    none, usual = prepare(spec).configs
    assert (none.params.self_play, usual.params.self_play) == (("random", 0), ("random", 16))
    assert none.shape != usual.shape
    assert usual.config_id == config_of(DUEL, overrides=["self_play.pool=16"]).config_id
    small, large = (engine_footprint(each.runs([1])[0]).tensors for each in (none, usual))
    assert large - small > 16 * 4 * 2 * 256 * 256


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_of(DUEL), "env: in this env one agent gains .* 'self_play: true'"),
        (spec_of(DUEL, search={"objective": "auc"}), "objective: metrics.a"),
        (spec_of(DUEL, self_play={"pool": 257}), "self_play.pool: expected less than or equal"),
        (spec_of(DUEL, self_play={"pool": {"grid": [1]}}), "put self_play.pool under params"),
        (spec_of(DUEL, self_play={"oponent": "random"}), "did you mean 'opponent'"),
        (spec_of(DUEL, self_play={"opponent": "s3://a/b"}), "copy the exported folder"),
        (spec_of(DUEL, self_play={"opponent": "no.py:f"}), "self_play.opponent: there is no file"),
        (spec_of(DUEL, self_play={"opponent": "rnadom"}), "self_play.opponent: .*rnadom"),
        (spec_of(DUEL, {"self_play.opponent": "random"}, self_play=True), "the yardstick"),
        (spec_of(DUEL, {"self_play.pool": 4}), "needs the line 'self_play: true'"),
        (spec_of(TIMED, {"agents": {"a b": ["one"]}}), "a group's name has only"),
        (spec_of(TIMED, {"agents": "all"}), "expected shared, each, or groups"),
        (spec_of(TIMED, metrics=["one"]), "metrics.one is the return of the group one"),
        (spec_of(TIMED, algorithm="DQN"), "only PPO trains an env of several agents"),
        (spec_of(TIMED, engine="rllib"), "an env of several agents needs the fused engine"),
        (spec_of(TIMED, {"num_env_runners": 2}), "and num_env_runners=2 needs the rllib engine"),
        (spec_of(UNLIKE, {"agents": "shared"}), "chooser and pusher cannot share a policy"),
        (spec_of("CartPole-v1", self_play=True), "self_play is for an env of several agents"),
        (spec_of("CartPole-v1", {"agents": "shared"}), "agents is for an env of several"),
        (spec_of("CartPole-v1", self_play=True, algorithm="DQN"), "self_play is for PPO"),
        (
            spec_of(TIMED, {"agents": {"grid": ["each", BOTH]}}, search=BY_ONE),
            "a config has only the groups both",
        ),
    ],
)
def test_a_fault_is_named_before_anything_starts(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


def test_groups_count_towards_the_limit_on_metrics(monkeypatch):
    monkeypatch.setattr("packtune.search_spaces.agents.MAX_METRICS", 2)
    assert config_of(TIMED)
    with pytest.raises(BadInput, match="each of the 3 groups' returns is a metric"):
        config_of(UNLIKE)


def test_a_preset_suits_the_agent_with_box_actions():
    config = config_of(UNLIKE, preset="fast")
    groups = {group.name: group.params for group in config.params.groups(config.env.facts)}
    assert [name for name, own in groups.items() if own.free_log_std] == ["pusher"]
    assert groups["chooser"].action_mask
    assert not groups["pusher"].action_mask


def test_each_policy_adds_to_the_cost():
    shared, each = (config_of(TIMED, {"agents": agents}) for agents in ("shared", "each"))
    assert modelled_time(each, 10_000).shared > modelled_time(shared, 10_000).shared
    twice = config_of(TIMED, {"agents": "shared", "num_epochs": 60})
    assert modelled_time(twice, 10_000).each > 1.5 * modelled_time(shared, 10_000).each


@pytest.mark.parametrize(
    ("opponent", "file"),
    [("bots/rules.py:play", "bots/rules.py"), ("bots", "bots/policy.safetensors")],
)
def test_an_opponents_file_is_hashed_and_uploaded(tmp_path, opponent, file):
    (path := tmp_path / file).parent.mkdir()
    path.write_text("first")
    (written := tmp_path / "game.yaml").write_text(
        f"{{env: '{DUEL}', self_play: {{opponent: '{opponent}'}}, stop: {{steps: 1}}}}"
    )
    spec = load_spec(written)
    assert path in user_files(spec)[1]
    before = UserCode(spec.code_references, tmp_path, {}).current([file])
    path.write_text("second")
    assert UserCode(spec.code_references, tmp_path, {}).current([file])[file] != before[file]


@pytest.mark.parametrize(("env", "is_game"), [(DUEL, True), (UNLIKE, False)])
def test_init_writes_a_spec_that_plans(tmp_path, env, is_game):
    (path := tmp_path / "spec.yaml").write_text(first_spec(env, "PPO"))
    assert load_spec(path).ranks_by_tournament == is_game
    assert not packtune.plan(path, cpus=2).skipped


def test_tune_names_its_folder_after_a_pettingzoo_envs_module():
    assert default_folder("mpe2.simple_spread_v4:parallel_env", None) == "results/simple_spread_v4"
    assert default_folder("pettingzoo.classic.go_v5:env", None) == "results/go_v5"


def test_tune_writes_self_play_and_finds_an_opponent_from_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned = tuned_spec({"env": DUEL, "algorithm": "PPO"}, 3600, (), [this_machine(2)])
    (path := tmp_path / "spec.yaml").write_text(tuned.as_yaml())
    assert load_spec(path).ranks_by_tournament
    usual = config_of(DUEL, preset="fast", self_play=True).params.entropy_coeff
    searched = prepare(
        spec_of(DUEL, self_play=True, search={"space": "builtin", "samples": 1})
    ).spec
    assert usual > 0.1
    assert all(each.params["entropy_coeff"].holds(usual) for each in (load_spec(path), searched))
    for given, moved in [("best", "../best"), ("a.py:f", "../a.py:f"), ("random", "random")]:
        tuned.data["self_play"]["opponent"] = given
        assert tuned.moved_to(tmp_path / "out").data["self_play"]["opponent"] == moved
