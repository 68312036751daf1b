"""Envs train as their authors wrote them, or are refused with what they should have done."""

import gymnasium as gym
import pytest

import packtune
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, learnt, tiny, train, written
from tests.written_envs import LENGTH, Bonus, Short, Wage

ONCE = {"iterations": 1}


def scores(spec, out):
    runs = train(spec | {"stop": ONCE}, out).runs
    assert set(runs["status"]) == {"finished"}, runs["error"].tolist()
    return sorted(runs["score"])


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("old", r"step returned 4 values; it should return 5, and not the 4 of the old Gym"),
        ("no info", r"reset returned array.*; it should return 2: \(observation, info\)"),
        ("short", r"step returned an observation of the shape \(2,\); it should have .* \(3,\)"),
        ("infinite", r"step returned an observation that holds -?inf; all its numbers should be"),
        ("none", r"step returned an observation of None; it should be an array"),
        ("two rewards", r"step returned \[1, 2\] as its reward; it should be one number"),
        ("nan reward", r"step returned nan as its reward; it should be finite"),
        ("no dict", r"step returned None as its info; it should be a dict"),
        ("typo", r"AttributeError: .*observaton.* \(written_envs.py:\d+\)"),
    ],
)
@pytest.mark.parametrize("wrappers", [[], [written("Bonus")]], ids=["bare", "wrapped"])
def test_a_slip_is_refused_with_what_the_env_returned_and_what_it_should(slip, message, wrappers):
    if wrappers and slip == "two rewards":
        message = "TypeError"
    with pytest.raises(BadInput, match=message):
        packtune.plan(tiny(env=written("Wrong"), env_config={"slip": slip}, wrappers=wrappers))


def test_a_reset_that_takes_no_seed_is_refused():
    with pytest.raises(BadInput, match=r"reset takes no 'seed'; it should be reset\(self, \*"):
        prepare(tiny(env=written("Unseedable")))


def test_each_distinct_env_config_is_tried():
    def spec(*slips):
        return tiny(
            {"env_config.slip": {"grid": list(slips)}}, env=written("Wrong"), search=BY_SCORE
        )

    with pytest.raises(BadInput) as refused:
        prepare(spec("old", "short"))
    assert "with slip='old', step returned 4" in str(refused.value)
    assert "with slip='short', step returned an observation" in str(refused.value)
    fine, wrong = packtune.expand(spec("nothing", "old"))["skipped"].fillna("")
    assert not fine
    assert "step returned 4 values" in wrong


@pytest.mark.parametrize("form", ["numpy", "arrays", "lists"])
def test_what_gymnasium_accepts_trains_as_plain_values_do(tmp_path, form):
    plain = train(tiny(env=written("Short")), tmp_path / "plain").history
    loose = train(tiny(env=written("Loose"), env_config={"form": form}), tmp_path / form).history
    assert list(loose["fingerprint"]) == list(plain["fingerprint"])


def test_an_info_that_changes_its_shapes_and_keys_trains(tmp_path):
    assert 0 < scores(tiny(env=written("Talkative")), tmp_path)[0] < LENGTH


def test_env_config_reaches_a_dict_that_has_keywords_beside_it(tmp_path):
    found = [
        scores(tiny(env=written("Wage"), env_config={"wage": wage}), tmp_path / str(wage))
        for wage in (20, 40)
    ]
    assert found == [[20 * LENGTH], [40 * LENGTH]]


def test_it_does_so_under_a_registered_id_too(tmp_path, monkeypatch):
    entry = gym.envs.registration.EnvSpec("Wage-v0", written("Wage"))
    monkeypatch.setitem(gym.registry, entry.id, entry)
    assert scores(tiny(env=entry.id, env_config={"wage": 3}), tmp_path) == [3 * LENGTH]


@pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.long)])
def test_no_two_live_copies_get_the_same_indices(tmp_path, processes):
    (root := tmp_path / "claims").mkdir()
    params = {"evaluation_interval": 1, "num_env_processes": processes}
    spec = tiny(params, env=written("Listener"), env_config={"root": str(root)}, seeds=3)
    assert len(scores(spec, tmp_path / "out")) == 3
    assert not list(root.iterdir())


@pytest.mark.parametrize("sides", [[40, 12], [12, 40]])
def test_each_config_gets_the_model_that_its_own_spaces_call_for(sides):
    spec = {"env": written("Screen"), "params": {"env_config.pixels": {"grid": sides}}}
    configs = packtune.expand(spec | {"stop": ONCE, "search": BY_SCORE}).set_index(
        "env_config.pixels"
    )
    assert configs["model"].to_dict() == {40: "nature_cnn", 12: "small_cnn"}
    assert configs["skipped"].isna().all()


def test_wrappers_apply_in_order_with_their_settings_and_change_the_id(tmp_path):
    limit = {"use": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 2}
    base = tiny(env=written("Wage"), env_config={"wage": 1})
    spec = base | {"wrappers": [{"use": written("Bonus"), "bonus": 10}, limit]}
    assert scores(spec, tmp_path) == [22]
    assert prepare(spec).runs[0].config.config_id != prepare(base).runs[0].config.config_id


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("gymnasium.wrappers.TimeLimit", "write a colon before the class"),
        ("gymnasium.wrappers:TimeLimt", "TimeLimt"),
        ("gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("builtins:str", "returned no env"),
    ],
)
def test_a_wrapper_that_cannot_be_used_is_refused(wrapper, message):
    with pytest.raises(BadInput, match=message):
        prepare(tiny(wrappers=[wrapper]))


@pytest.mark.parametrize("records", [True, False])
def test_the_score_is_the_raw_return_and_the_policy_learns_from_the_wrapped_one(tmp_path, records):
    wrapped = train(
        tiny(env=written("normalised"), env_config={"records": records}), tmp_path / "a"
    )
    bare = train(tiny(env=written("Wage"), env_config={"wage": -7}), tmp_path / "b")
    assert set(wrapped.history["score"]) == {-7 * LENGTH}
    assert wrapped.history["vf_loss"].iloc[-1] != bare.history["vf_loss"].iloc[-1]


def test_so_it_is_under_a_clipping_wrapper_in_evaluation(tmp_path):
    clip = {"use": "gymnasium.wrappers:ClipReward", "min_reward": -1, "max_reward": 1}
    spec = tiny({"evaluation_interval": 1}, env=written("Wage"), env_config={"wage": 9})
    history = train(spec | {"wrappers": [clip]}, tmp_path).history
    assert set(history["score"]) == set(history["evaluation_score"]) == {9 * LENGTH}


@pytest.mark.usefixtures("without_ray")
def test_a_class_or_a_factory_may_be_passed_as_an_object_and_its_sweep_extends(tmp_path):
    class Local(Short):
        def earn(self, action):
            return 2.0

    def factory(wage):
        return Wage({"wage": wage})

    for name, keys, score in [
        ("class", {"env": Local, "wrappers": [Bonus]}, 3 * LENGTH),
        ("factory", {"env": factory, "env_config": {"wage": 4}}, 4 * LENGTH),
    ]:
        packtune.run(tiny(stop=ONCE, **keys), tmp_path / name)
        extended = packtune.run(tiny(**keys), tmp_path / name)
        assert extended.runs[["score", "resumed"]].iloc[0].tolist() == [score, "exactly"]
    assert learnt(extended).equals(learnt(packtune.run(tiny(**keys), tmp_path / "at once")))


@pytest.mark.parametrize("word", ["no", "off", "No"])
def test_no_as_text_is_refused_where_the_env_wants_a_flag(tmp_path, word):
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        f"env: {written('Flagged')}\nenv_config: {{wind: {word}}}\nstop: {{iterations: 1}}\n"
    )
    with pytest.raises(BadInput, match=rf"env_config.wind.*'{word}' is text here.*write false"):
        prepare(spec)


def test_it_draws_a_warning_where_the_type_is_unknown_and_none_where_text_is_wanted():
    def warnings(**settings):
        return prepare(tiny(env=written("Flagged"), env_config=settings)).warnings

    assert "write false if that is meant" in warnings(options={"fog": "off"})[0]
    assert warnings(mode="off", wind=False) == []
