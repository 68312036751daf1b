import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.errors import BadInput
from packtune.hyperparameters.registry import all_parameters
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.spec import KEYS
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, EXAMPLES, probe, tiny

CLEAN = """\
env: CartPole-v1
params:
  lr: {grid: [1e-4, 0.001]}
  use_kl_loss: false
  train_batch_size: 1e3
stop: {steps: 200_000}
"""


def read(tmp_path, content, *overrides):
    path = tmp_path / "spec.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepare(path, overrides).spec


def problems(tmp_path, content, *overrides):
    with pytest.raises(BadInput) as raised:
        read(tmp_path, content, *overrides)
    return [problem.removeprefix(f"{tmp_path}/") for problem in raised.value.problems]


def test_numbers_are_numbers(tmp_path):
    spec = read(tmp_path, CLEAN)
    assert spec.params["lr"].values == [0.0001, 0.001]
    assert repr(spec.params["train_batch_size"].values) == "[1000]"
    assert spec.stop.steps == 200000


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("false", "no"),
        CLEAN.replace("1e-4", "'1e-4'"),
        CLEAN.replace("200_000", "2e5") + "checks:\nenv_config:\n",
        CLEAN.replace("  use_kl_loss: false", "  <<: {use_kl_loss: false}"),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


def test_all_problems_come_at_once_with_line_key_and_nearest_name(tmp_path):
    found = problems(
        tmp_path,
        "env: CartPol-v1\nseed: 3\nparams:\n  gama: 0.9\n  lr: fast\n"
        "  minibatch_size: 5000\n  clip_param: {gird: [0.1]}\nstop: {rewards: 1}\n",
    )
    expected = [
        "spec.yaml:1: env: unknown env 'CartPol-v1'; did you mean 'CartPole-v1'?",
        "spec.yaml:2: seed: unknown key; packtune calls it seeds, a count or a list",
        "spec.yaml:4: params.gama: unknown parameter; did you mean 'gamma'?",
        "spec.yaml:5: params.lr: expected a valid number; found 'fast'",
        "spec.yaml:6: params.minibatch_size: minibatch_size 5000 is above train_batch_size 4000",
        "spec.yaml:7: params.clip_param.gird: unknown form; did you mean 'grid'?",
        "spec.yaml:8: stop.rewards: unknown key; did you mean 'reward'?",
        "spec.yaml:8: stop: needs a hard budget",
    ]
    assert len(found) == len(expected)
    for start in expected:
        assert any(problem.startswith(start) for problem in found), start


def test_a_faulty_value_causes_no_second_complaint(tmp_path):
    overrides = "train_batch_size=large", "minibatch_size=5000"
    assert len(problems(tmp_path, CLEAN, *overrides)) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("200_000", "200,000", "group digits as 200_000"),
        ("0.001", "0,001", "starts with 0"),
        ("1e3", "1,000", "expected a number such as"),
        ("1e3", "true", "expected a valid integer"),
        ("1e3", "100.5", "expected a valid integer"),
        ("1e-4", ".nan", "finite"),
        ("1e-4", "-1", "greater than 0"),
        ("{grid: [1e-4, 0.001]}", "[1e-4, 0.001]", "write {grid: [...]}"),
        ("grid", "loguniform", "sampled parameters need a budget"),
        ("grid: [1e-4, 0.001]", "grid: []", "at least one value"),
        ("  lr", "\tlr", "has a tab"),
        ("env: ", "env:\N{NO-BREAK SPACE}", "no-break spaces"),
        ("  use_kl_loss: false", "  lr: 1", "duplicate key"),
        ("env:", "env: !!python/object/apply:os.system", "env"),
        ("CartPole-v1", "missing.py:Env", "there is no file"),
        ("CartPole-v1", probe("Coridor"), "did you mean 'Corridor'?"),
        ("CartPole-v1", "CartPole-v1\nenv_config: {wind: 1}", "unexpected keyword argument 'wind'"),
        ("CartPole-v1", "CartPole-v1\nalgorithm: PPOO", "did you mean 'PPO'?"),
        ("CartPole-v1", "CartPole-v1\nengine: fussed", "did you mean 'fused'?"),
        ("CartPole-v1", "CartPole-v1\nsearch: {method: optnua}", "did you mean 'optuna'?"),
        ("CartPole-v1", "CartPole-v1\nsearch: {objective: aucs}", "did you mean 'auc'?"),
        ("CartPole-v1", "CartPole-v1\nsearch: {halving: true}", "needs 'method: optuna'"),
        ("CartPole-v1", "CartPole-v1\nsearch: {method: random}", "samples: is required"),
        ("CartPole-v1", "CartPole-v1\nsearch: {objective: steps_to_target}", "needs stop.reward"),
        ("CartPole-v1", "CartPole-v1\nalgorithm: SAC", "set actor_lr"),
        ("CartPole-v1", "CartPole-v1\nseeds: [1, 1]", "only once"),
        ("CartPole-v1", "CartPole-v1\nexclude: [{lr: {min: 0}}]", "excludes every config"),
        ("CartPole-v1", "CartPole-v1\nrllib: {batch_mod: x}", "did you mean 'batch_mode'?"),
        ("CartPole-v1", "CartPole-v1\nrllib: {gamma: 0.5}", "set gamma under params"),
        ("CartPole-v1", "CartPole-v1\nrllib: {observation_filter: x}", "has no effect"),
        ("CartPole-v1", "CartPole-v1\nrllib: {batch_mode: x}", "RLlib refuses it"),
        ("CartPole-v1", "CartPole-v1\nengine: fused\nrllib: {explore: true}", "needs the rllib"),
        ("steps: 200_000}", "iterations: 1, reward: 1}\nsearch: {objective: auc}", "stop.steps"),
        (CLEAN, "", "found nothing"),
        (CLEAN, "params:\nexclude: [{env_config.x: 1}]", "is not under params"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, old, new, message):
    assert message in "\n".join(problems(tmp_path, CLEAN.replace(old, new)))


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)
HUGE_GRID = "".join(f"  env_config.k{n}: {{grid: [1, 2, 3, 4]}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# " + "x" * 10**6, "at most 64 KiB"),
        ("a: " + "[" * 5000 + "]" * 5000, "nest at most 16"),
        (BOMB, "at most 50,000 values"),
        (CLEAN.replace("params:\n", "params:\n" + HUGE_GRID), "at most 100,000"),
        (CLEAN + "seeds: 1e12\n", "a count from 1 to 100,000"),
    ],
    ids=["size", "depth", "aliases", "grid", "seeds"],
)
def test_input_past_a_limit_is_refused(tmp_path, content, message):
    assert message in problems(tmp_path, content)[0]


def test_set_reaches_parameters_and_sections(tmp_path):
    overrides = ["lr=1e-2", "params.lambda={grid: [0.9, 1]}", "stop.reward=5", "seeds=2"]
    spec = read(tmp_path, CLEAN, *overrides, "env_config.sutton_barto_reward=true")
    assert spec.params["lr"].values == [0.01]
    assert spec.params["lambda_"].values == [0.9, 1.0]
    assert (spec.stop.steps, spec.stop.reward, spec.seeds) == (200000, 5, [1, 2])
    assert spec.env_config == {"sutton_barto_reward": True}
    assert problems(tmp_path, CLEAN, "lr=x")[0].startswith("--set: params.lr: expected")
    assert "KEY=VALUE" in problems(tmp_path, CLEAN, "lr")[0]


def test_a_dict_may_hold_numpy_values_and_is_left_unchanged():
    source = tiny({"lr": {"grid": np.array([0.1, 0.2])}}, seeds=range(2))
    spec = load_spec(source, ["gamma=0.5"])
    assert (spec.params["lr"].values, spec.seeds) == ([0.1, 0.2], [0, 1])
    assert "gamma" not in source["params"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_written_spec_reads_back_the_same(path):
    spec = load_spec(path)
    written, declarations = json.loads(json.dumps([spec.written(), spec.declarations]))
    assert load_spec(written, declarations=declarations) == spec


WORDS = st.sampled_from(
    [*KEYS, *all_parameters(), "grid", "when", "int", "pow2", "steps", "min", "auto"]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(
    st.dictionaries(st.sampled_from([key for key in KEYS if key != "rllib"]), ANYTHING, max_size=2),
    st.dictionaries(WORDS, ANYTHING, max_size=3),
)
def test_any_data_is_a_spec_or_bad_input(keys, params):
    try:
        assert prepare(tiny(params) | keys).configs
    except BadInput as error:
        assert str(error).startswith("spec")  # noqa: PT017


def test_set_overrides_a_searched_setting_of_the_env_and_can_search_one():
    spec = tiny({"env_config.length": {"grid": [2, 3]}}, env=probe("Corridor"), search=BY_SCORE)
    for source, value, lengths in [
        (spec, "7", [7]),
        (spec | {"params": {}}, "{grid: [4, 5]}", [4, 5]),
    ]:
        configs = prepare(source, [f"env_config.length={value}"]).configs
        assert [config.env.settings["length"] for config in configs] == lengths
