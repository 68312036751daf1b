"""The spec's `schedules`: their factors, and that each number follows one or refuses it."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import packtune
from packtune.errors import BadInput
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.schedules import (
    ScheduleSpec,
    at_step,
    factor,
    schedule_refusals,
    why_unschedulable,
)
from packtune.sweeps.preparation.preparing import prepare
from tests.extending.test_own_losses import own, started, trained
from tests.fused.each_number import EVERY_NUMBER_ACTIVE
from tests.helpers import tiny, tiny_ppg, tiny_replay, train


def written(entry, steps=1000):
    return ScheduleSpec.model_validate(entry).written(steps)


@pytest.mark.parametrize(
    ("entry", "factors"),
    [
        ("cosine", {0: 1, 1 / 3: 0.75, 0.5: 0.5, 1: 0, 2: 0}),
        ({"cosine": {"to": 0.2, "warmup": 0.2}}, {0.1: 0.5, 0.2: 1, 0.6: 0.6, 1: 0.2}),
        ({"linear": None}, {0: 1, 0.25: 0.75, 1.5: 0}),
        ({"linear": {"to": 3, "warmup": 0.5}}, {0.125: 0.25, 0.75: 2, 9: 3}),
        ({"warmup": 0.1}, {0.05: 0.5, 0.1: 1, 1: 1}),
        ({"points": [[0.2, 1], [0.6, 0.2]]}, {0: 1, 0.2: 1, 0.4: 0.6, 0.6: 0.2, 1: 0.2}),
        ({"points": [[0.5, 1], [0.5, 0.1]]}, {0.49: 1, 0.5: 0.1}),
    ],
)
def test_the_factors_are_those_worked_out_by_hand(entry, factors):
    schedule = ScheduleSpec.model_validate(entry)
    assert {done: schedule.factor(done) for done in factors} == pytest.approx(factors)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sampled_from(["cosine", "linear"]), *[st.floats(0, 0.99)] * 3, st.floats(1e-6, 1))
def test_a_curve_keeps_its_form_and_its_range_and_never_begins_at_0(kind, to, warmup, done, stride):
    schedule = written({kind: {"to": to, "warmup": warmup}})
    assert written(schedule, steps=5) == schedule
    assert (to - 1e-15 if done >= warmup else 0) <= factor(schedule, done, stride) <= 1
    assert factor(schedule, 0, stride) > 0
    assert factor(schedule, 1, stride) == to


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        (0.5, "expected a schedule"),
        ({}, "one of cosine"),
        ({"cosine": {}, "linear": {}}, "one of cosine"),
        ({"cosine": {"to": 0}, "warmup": 0.1}, "within the curve"),
        ({"cosine": {"warmup": 1000}}, "less than 1"),
        ({"linear": {"end": 0}}, "end"),
        ({"points": [[0.5, 1], [0.2, 0]]}, "rising order"),
        ({"points": [[0, 1], [5000, 0]]}, "less than or equal to 1"),
    ],
)
def test_a_faulty_schedule_is_refused(entry, error):
    with pytest.raises(ValidationError, match=error):
        written(entry)


@pytest.mark.parametrize(
    ("name", "entry", "params", "reason"),
    [
        ("lr", "cosine", {}, None),
        ("clip_param", "linear", {}, None),
        ("gamma", {"linear": {"to": 1.01}}, {}, None),
        ("gamma", {"points": [[0, 1], [0.1, 1.1], [1, 1]]}, {}, "takes gamma to 1.089"),
        ("gamma", {"warmup": 0.1}, {"adaptive_gamma": True}, "already moves gamma"),
        ("adam_epsilon", "cosine", {}, "takes adam_epsilon to 0"),
        ("grad_clip", "cosine", {"grad_clip": 1.0}, "takes grad_clip to 0"),
        ("grad_clip", {"warmup": 0.1}, {}, "which is null"),
        ("entropy_coeff", "cosine", {}, "which is 0"),
        ("kl_target", {"warmup": 0.1}, {"use_kl_loss": False}, "only if use_kl_loss"),
    ],
)
def test_a_factor_must_keep_its_number_in_range_and_have_an_effect(name, entry, params, reason):
    found = schedule_refusals(ALGORITHMS["PPO"](params | {f"schedules.{name}": written(entry)}))
    assert [reason in each.reason for each in found] == ([True] if reason else [])


def test_a_value_that_pbt_has_raised_stays_in_its_range():
    params = ALGORITHMS["PPO"]({"schedules.gamma": written({"linear": {"to": 1.01}})})
    assert at_step(params, 1000).gamma == pytest.approx(0.9999)
    assert at_step(params.replace(gamma=0.999), 1000).gamma == 1


_UNMOVED = ("lr_schedule", "clip_schedule", "entropy_schedule", "schedule_steps", "adaptive_gamma")
ON_POLICY = {name: each for name, each in EVERY_NUMBER_ACTIVE.items() if name not in _UNMOVED}
ON_POLICY |= {"weight_decay": 0.1, "vf_change_limit": 0.1}
REPLAY = {"grad_clip": 0.01, "adam_epsilon": 1e-3, "tau": 0.5, "gradient_steps": 2}
# What a number needs beyond those values, to have an effect.
NEEDS = {
    "max_return": {"adaptive_gamma": True, "max_return": 60},
    "kl_target": {"kl_target": 10},
    "target_entropy": {"target_entropy": 3},
    "initial_epsilon": {"epsilon_steps": 1000},
}
REFUSED = {"kl_coeff", "log_std_init", "initial_alpha", "lr_decay"}
REFUSED |= {"final_lr", "final_clip_param", "final_entropy_coeff"}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "spec",
    [
        tiny(ON_POLICY),
        tiny_replay("DQN", REPLAY | {"final_epsilon": 0.8}),
        tiny_replay("SAC", REPLAY | {"actor_lr": 0.01}),
        tiny_replay("TD3", REPLAY | {"actor_lr": 0.01}),
        long(tiny_ppg(ON_POLICY)),
        long(tiny(ON_POLICY | {"use_lstm": True, "lstm_cell_size": 8})),
        long(tiny_replay("DQN", REPLAY | {"final_epsilon": 0.8, "compile": "eager"})),
        long(tiny_replay("SAC", REPLAY | {"actor_lr": 0.01, "compile": "eager"})),
        long(tiny_replay("TD3", REPLAY | {"actor_lr": 0.01, "compile": "eager"})),
    ],
)
def test_every_float_number_follows_a_schedule_or_refuses_it(spec):
    kind, runs = ALGORITHMS[spec.get("algorithm", "PPO")], {}
    # It is 1 at first, so a number that is read only once shows no change.
    falls = {"points": [[0, 1], [1, 1e-6]], "steps": 20}
    for name in kind.float_numbers():
        plain = spec | {"params": spec["params"] | NEEDS.get(name, {})}
        if name in REFUSED:
            with pytest.raises(BadInput, match=why_unschedulable(kind, name)):
                prepare(plain | {"schedules": {name: falls}})
        else:
            runs[name] = [
                prepare(plain | each).runs[0] for each in ({}, {"schedules": {name: falls}})
            ]
    stack = list({run.key: run for pair in runs.values() for run in pair}.values())
    assert len({run.shape for run in stack}) == 1

    together = trained(started(stack), 4)

    assert len(runs) >= 8
    assert [n for n, (a, b) in runs.items() if together[a.key][0] == together[b.key][0]] == []
    for _, run in runs.values():
        trainer = started([run])
        trained(trainer, 2)
        assert (
            trained(started([run], {run.key: trainer.save(run.key)}), 2).items() <= together.items()
        )


def test_a_number_that_switches_code_on_may_begin_at_0():
    def weights(schedule):
        spec = tiny({"weight_decay": 1, "compile": "eager"}, schedules={"weight_decay": schedule})
        return [each[0] for each in trained(started(prepare(spec).runs), 2).values()]

    rises, stays = ({"points": [[0, 0], [1, last]], "steps": 10} for last in (1, 0))
    assert weights(rises) != weights(stays)


def test_the_history_has_the_values_and_a_schedule_multiplies_lr_schedule(tmp_path):
    """An episode of Pendulum outlasts these runs, so each iteration has 128 steps."""
    params = {"lr": 0.01, "lr_schedule": "linear", "final_lr": 0.002, "weight": 2}
    schedules = {"lr": {"warmup": 0.5}, "weight": "cosine"}
    spec = own("SmallLogits", params, env="Pendulum-v1", stop={"steps": 512}, schedules=schedules)
    history = train(spec, tmp_path).history
    rates = [0.01 / 2, 0.008, 0.006, 0.004]
    assert list(history["scheduled_lr"]) == list(history["learning_rate"]) == pytest.approx(rates)
    root = math.sqrt(0.5)
    assert list(history["scheduled_weight"]) == pytest.approx([2, 1 + root, 1, 1 - root])


def test_the_rllib_engine_refuses_a_schedule():
    with pytest.raises(BadInput, match=r"schedules\.lr"):
        prepare(tiny(engine="rllib", stop={"steps": 512}, schedules={"lr": "cosine"}))


@pytest.mark.slow
def test_a_schedule_multiplies_what_pbt_sets_and_a_replay_has_the_same_bits(tmp_path, without_ray):
    search = {"method": "pbt", "population": 4, "interval": 256}
    keys = {"search": search, "stop": {"steps": 1024, "window": 5}, "checks": {"reruns": 1}}
    rates = {"weight": {"loguniform": [0.01, 1]}}
    spec = own("SmallLogits", rates, schedules={"weight": {"linear": {"to": 0.5}}}, **keys)
    sweep = packtune.run(spec, tmp_path, cpus=1)

    assert [each.outcome for each in packtune.check(sweep)] == ["pass", "pass"]
    assert sweep.runs["schedule"].map(len).max() > 1
    for run in sweep.runs[sweep.runs["rerun"] == 0].itertuples():
        rows = sweep.history[sweep.history["run_id"] == run.run_id].sort_values("iteration")
        began = rows["steps"][rows["steps"] < rows["steps"].max()].max()
        assert rows["scheduled_weight"].iloc[-1] == pytest.approx(run.weight * (1 - began / 2048))
