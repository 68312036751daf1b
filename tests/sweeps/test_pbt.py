"""Population-based training: its exchanges, and that nothing about where it runs changes them."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtune
from packtune.engines.fused.stack import Stack
from packtune.search_spaces.schema.axes import Axis
from packtune.store.decisions import Generation
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.searches.population import Population, mutated
from tests.helpers import fingerprints, learnt, render, scripted_record, tiny, tiny_replay

pytestmark = pytest.mark.usefixtures("without_ray")
SEARCH = {"method": "pbt", "population": 4, "interval": 256}
RATES = {"lr": {"loguniform": [1e-4, 3e-2]}, "gamma": {"one_minus_loguniform": [0.8, 0.99]}}
PPO = tiny(RATES, search=SEARCH, seeds=2, stop={"steps": 1024, "window": 5})
DQN = tiny_replay("DQN", RATES, search=SEARCH | {"interval": 72}, stop={"steps": 280, "window": 3})
WHOLE, SPLIT = {"cpus": 1}, {"cpus": 1, "overrides": ["packing.max_stack=3"]}


def exchanges(out):
    return [each.schedules for each in Generation.read_all(Folder(out))]


@pytest.mark.parametrize(
    "spec",
    [
        PPO,
        DQN,
        PPO
        | {
            "search": SEARCH | {"objective": "evaluation.score"},
            "final_evaluation": {"episodes": 2},
        },
        # Pendulum's first episodes end after 800 steps, and no member is replaced before.
        PPO | {"env": ["CartPole-v1", "packtune/Pendulum-v1"], "seeds": 1, "stop": {"steps": 1536}},
    ],
    ids=["PPO", "DQN", "evaluated", "two envs"],
)
@pytest.mark.slow
@pytest.mark.long_except("PPO")
def test_rows_checkpoints_and_a_replay_from_the_start_give_the_same_bits(
    tmp_path, monkeypatch, spec
):
    copies, copy_run = [], Stack.copy_run
    monkeypatch.setattr(Stack, "copy_run", lambda *given: copies.append(copy_run(*given)))
    split = packtune.run(spec, tmp_path / "split", **SPLIT)
    assert not copies
    whole = packtune.run(spec | {"checks": {"reruns": 1}}, tmp_path / "whole", **WHOLE)
    assert bool(copies) == (spec["env"] == "CartPole-v1")
    assert fingerprints(whole) == fingerprints(split)
    assert exchanges(tmp_path / "whole") == exchanges(tmp_path / "split")
    assert [each.outcome for each in packtune.check(whole)] == ["pass", "pass"]
    assert (len(whole.configs), whole.runs["schedule"].map(len).max() > 1) == (4, True)


@pytest.mark.slow
def test_a_gpus_code_exchanges_rows_and_replays_exactly(tmp_path, gpu_path):
    spec = PPO | {"checks": {"reruns": 1}, "params": PPO["params"] | {"compile": "eager"}}
    sweep = packtune.run(spec, tmp_path, **WHOLE)
    assert [each.outcome for each in packtune.check(sweep)] == ["pass", "pass"]
    assert sweep.runs["schedule"].map(len).max() > 1


def test_a_copy_has_its_parents_past_and_then_trains_with_its_new_values(tmp_path):
    sweep = packtune.run(PPO | {"stop": {"steps": 512, "window": 5}}, tmp_path, **WHOLE)
    runs, history = sweep.runs.query("seed == 1"), sweep.history.set_index("run_id")
    (child,) = runs[runs["schedule"].map(len) > 1].itertuples()
    (old, new), ours = child.schedule, history.loc[child.run_id]
    theirs = history.loc[runs.set_index("config_id")["run_id"][new["parent"]]]
    assert list(ours["fingerprint"][:2]) == list(theirs["fingerprint"][:2])
    assert ours["fingerprint"].iloc[2] != theirs["fingerprint"].iloc[2]
    assert list(ours["learning_rate"][:4]) == [old["values"]["lr"]] * 2 + [new["values"]["lr"]] * 2
    assert (child.lr, child.gamma) == (new["values"]["lr"], new["values"]["gamma"])


@pytest.mark.parametrize("name", ["gamma", "entropy_coeff", "weight_decay", "clip_param"])
@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.long_except(
    "auto-gamma", "auto-entropy_coeff", "auto-weight_decay", "eager-clip_param"
)
def test_any_value_alone_takes_effect_after_a_copy(tmp_path, name, mode):
    params = {name: {"choice": [0.001 if name == "clip_param" else 0, 0.9]}, "compile": mode}
    spec = tiny(params | {"lr": 0.02}, search=SEARCH | {"population": 2, "interval": 512})
    sweep = packtune.run(spec | {"stop": {"steps": 1000, "window": 5}}, tmp_path, **WHOLE)
    weights = sweep.history.groupby("iteration")["weights_hash"].nunique()
    assert list(weights[:5]) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("options", [WHOLE, SPLIT])
@pytest.mark.slow
@pytest.mark.long
def test_a_kill_or_lost_files_change_nothing(tmp_path, monkeypatch, options):
    spec = PPO | {"recovery": {"checkpoint_seconds": 0}}
    calm, iterate, left = packtune.run(spec, tmp_path / "calm", **options), Stack.iterate, [0]

    def dying(stack):
        left[0] -= 1
        if not left[0]:
            raise SystemExit
        return iterate(stack)

    monkeypatch.setattr(Stack, "iterate", dying)
    for left[0] in (3, 2, 4):
        with pytest.raises(SystemExit):
            packtune.run(spec, tmp_path / "killed", **options)
    assert learnt(packtune.run(spec, tmp_path / "killed", **options)).equals(learnt(calm))

    sorted((tmp_path / "killed").glob("search/*"))[-1].write_text("{")
    shutil.rmtree(tmp_path / "killed" / "checkpoints")
    assert "generation-00003" in packtune.check(packtune.load(tmp_path / "killed"))[-1].detail
    assert learnt(packtune.run(spec, tmp_path / "killed", **options)).equals(learnt(calm))


def test_the_report_has_the_ancestry_and_confirmation_replays_the_schedule(tmp_path):
    sweep = packtune.run(
        PPO | {"checks": {"confirm_seeds": 1, "finalists": 4}}, tmp_path / "a", **WHOLE
    )
    rates = sweep.history.merge(sweep.runs[["run_id", "config_id"]]).query("iteration < 9")
    assert (rates.groupby(["config_id", "iteration"])["learning_rate"].nunique() == 1).all()
    table = render(sweep, "table").decode().partition("schedule and ancestry")[2]
    changes = sweep.runs.set_index("config_id")["schedule"][sweep.configs["config_id"][0]].iloc[0]
    assert all(
        f"{c['values']['lr']:.6g}" in table and (c["parent"] or "") in table for c in changes
    )
    assert "schedule.yaml" in " ".join(
        packtune.export(tmp_path / "a", tmp_path / "best", onnx=False)
    )
    assert packtune.extend(tmp_path / "a", top=1, steps=1500).configs["steps"][0] >= 1500
    with pytest.raises(packtune.BadInput, match="it is fixed under pbt"):
        packtune.run(PPO | {"seeds": 3}, tmp_path / "a")


def test_a_member_that_diverges_is_replaced(tmp_path):
    spec = tiny(
        {"lr": {"choice": [1e-3, 2e-3, 3e-3, 1e30]}, "fcnet_activation": "relu"}, search=SEARCH
    )
    spec |= {"stop": {"steps": 512, "window": 5}}
    doomed = next(c.config_id for c in prepare(spec).configs if c.params.lr == 1e30)
    sweep = packtune.run(spec, tmp_path, **WHOLE)
    assert sweep.runs.set_index("config_id")["schedule"][doomed][0]["values"]["lr"] < 1
    assert sweep.runs["iterations"].min() >= 2


@pytest.mark.parametrize(
    ("scores", "copies"),
    [
        ([1, 2, 3, 4], {0: 3}),
        ([5, 5, 5, 5], {}),
        ([None, 2, 3, 4], {1: 3}),
        (["diverged", 1, "failed", 4], {0: 3, 2: 3}),
        (["diverged"] * 4, {}),
    ],
)
def test_only_a_member_that_is_worse_or_broken_is_replaced(scores, copies):
    prepared = prepare(PPO | {"seeds": 1})
    population, ids = (
        Population.at_start(prepared.spec, SEARCH["interval"], prepared.configs),
        [c.config_id for c in prepared.configs],
    )
    pairs = zip(prepared.runs, scores, strict=True)
    records = [scripted_record(run, s if isinstance(s, str) else [s]) for run, s in pairs]
    schedules = population.following(records).generation.schedules
    found = {
        ids.index(n): ids.index(each[1]["parent"]) for n, each in schedules.items() if each[1:]
    }
    assert found == copies


@given(
    form=st.sampled_from(["uniform", "loguniform", "one_minus_loguniform", "choice"]),
    quantile=st.floats(0, 0.999),
    key=st.integers(0, 999),
)
def test_a_mutation_stays_in_its_range_and_follows_from_its_key(form, quantile, key):
    axis = Axis(form, [0.01, 0.2, 0.9] if form == "choice" else [0.01, 0.9])
    value = axis.at(quantile)
    assert axis.at(axis.quantile(value)) == pytest.approx(value, rel=1e-4)
    new = mutated({"x": axis}, {"x": value}, key)
    assert new == mutated({"x": axis}, {"x": value}, key)
    assert new["x"] in axis.values if form == "choice" else 0.01 <= new["x"] <= 0.9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_epochs={int: [1, 4]}", "varies only rates and coefficients"),
        ("algorithm={choice: [PPO, PPG]}", "algorithm: pbt varies only"),
        ("kl_coeff={uniform: [0.1, 1]}", "only sets how a run begins"),
        ("lr={grid: [0.1, 0.2]}", "write choice in place of grid"),
        ("grad_clip={choice: [null, 1]}", "takes no null"),
        ("engine=rllib", "the rllib engine cannot"),
        ("search.interval=1024", "leaves no exchange"),
        ("search.interval=null", "is required by method pbt"),
        ("stop.reward=400", "takes only stop.steps"),
        ("search.batch=8", "search.batch: needs 'method: auto' or"),
        ("search.batch=4", "search.batch: needs 'method: auto' or"),
        ("search.sampler=tpe", "search.sampler: needs 'method: optuna'"),
        ("search.method=random", "population: needs 'method: pbt'"),
    ],
)
def test_what_a_population_cannot_honour_is_refused(override, message):
    with pytest.raises(packtune.BadInput, match=message):
        prepare(PPO, [override])
