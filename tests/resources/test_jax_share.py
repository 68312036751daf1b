"""Who gets JAX onto a card, and with what limit. The card is that of jax_card/jax_plugins."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from packtune.cluster.requests import TrialRequest
from packtune.engines.own import variables
from packtune.engines.trainer import Allocation
from packtune.errors import is_out_of_memory
from packtune.hyperparameters.values import GIB
from packtune.resources import jax_share
from packtune.resources.costs import estimated_cost
from packtune.resources.machines.nodes import Node
from packtune.resources.planner import Planner
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.jobs import Job, TrialSpec
from tests.helpers import ROOT, packtune, tiny

JAX_CARD = ROOT / "tests" / "resources" / "jax_card"
INNER_JAX = f"{JAX_CARD}/inner_jax.py:InnerJax"
NODE = Node("node", 8, 1, gpu_memory=16 * GIB)


@pytest.fixture
def starts(monkeypatch, tmp_path):
    """Gives new processes the card. Returns a function that lists each start of JAX on it."""
    (log := tmp_path / "card.log").touch()
    monkeypatch.setenv("CARD_LOG", str(log))
    monkeypatch.setenv("PYTHONPATH", f"{JAX_CARD}{os.pathsep}{ROOT}")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax_share, "_users", {})
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def python(program, variables=None):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=variables, text=True).splitlines()


NOTEBOOK = """
import os, sys
{first}
from packtune.sweeps.preparation.preparing import prepare
facts = [prepare(dict(env=each, stop=dict(steps=9))).runs[0].env.facts for each in {envs}]
print([each.uses_jax for each in facts])
print(os.path.getsize(os.environ["CARD_LOG"]), [n for n in os.environ if n[:4] in ("JAX_", "XLA_")])
import jax.extend
mine = sys.modules["packtune_user_inner_jax"].DRIFT + 1
print(mine, mine.device.client is jax.extend.backend.get_backend("made_up"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", pytest.param("import jax", marks=pytest.mark.long)])
def test_checking_an_env_takes_no_card_and_a_program_keeps_its_own_jax(starts, first):
    envs = [INNER_JAX, "CartPole-v1", INNER_JAX]
    printed = python(NOTEBOOK.format(first=first, envs=envs))
    assert printed == ["[True, False, True]", "0 []", "[1.5  0.75] True"]
    (own,) = starts()
    assert not {"preallocate", "memory_fraction"} & own.keys()


@pytest.mark.slow
def test_an_env_is_known_to_use_jax_also_once_all_that_it_needs_is_compiled(monkeypatch):
    monkeypatch.setattr("packtune.jax_process.owns_process", lambda: True)
    spec = tiny(
        {"env_config.limit": {"grid": [5, 6]}}, env=INNER_JAX, search={"objective": "score"}
    )
    assert [run.env.facts.uses_jax for run in prepare(spec).runs] == [True, True]


@pytest.mark.long
@pytest.mark.parametrize(
    ("params", "options"),
    [({}, []), ({"num_env_processes": 2}, []), ({"num_gpus": 0.5}, ["--simulate-gpus", "1"])],
    ids=["no share", "env processes", "a simulated share"],
)
def test_no_process_of_a_sweep_without_a_real_share_starts_jax_on_a_card(
    starts, tmp_path, params, options
):
    (tmp_path / "spec.yaml").write_text(json.dumps(tiny(params, env=INNER_JAX)))
    ended = packtune("run", tmp_path / "spec.yaml", "--out", tmp_path / "out", *options)
    (record,) = (json.loads(each.read_text()) for each in tmp_path.glob("out/runs/*.json"))
    assert "finished" in str(record), ended.stderr
    assert "os.fork" not in ended.stderr
    assert starts() == []


TRIAL = """
import pickle
from packtune.cluster.trainable import SweepTrial

class ImportsTheEnv:
    def __reduce__(self):
        return __import__, ("inner_jax",)

config = dict(trial_spec=pickle.dumps(ImportsTheEnv()), jax_share=2500)
SweepTrial.__new__(SweepTrial).setup(config)
"""


@pytest.mark.slow
def test_a_trial_limits_jax_before_it_loads_any_of_the_users_code(starts, monkeypatch):
    """The card is unknown here, and so is taken to have 16 GiB. XLA aborts at an unknown flag."""
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    python(TRIAL)
    (start,) = starts()
    assert (start["preallocate"], start["allocator"]) == (False, "default")
    assert start["memory_fraction"] == pytest.approx((4 - 0.75) / 2 / 16, abs=1e-6)
    assert "--xla_gpu_exclude_nondeterministic_ops=true" in start["flags"]


@pytest.mark.parametrize("share", [0, 5000])
def test_a_trainer_of_the_users_inherits_none_of_its_trials_limits(monkeypatch, starts, share):
    monkeypatch.setattr(jax_share, "started_jax", lambda: True)
    monkeypatch.setenv("XLA_FLAGS", "--theirs")
    jax_share.limit_jax(share)
    found = variables.trainer_variables(Allocation(), 1, 1, [])
    assert {name: found[name] for name in found if name[:4] in ("JAX_", "XLA_", "PJRT")} == {
        "XLA_FLAGS": "--theirs"
    }


FAKE_TORCH = """
class cuda:
    _lazy_call = staticmethod(lambda call: call())
    device_count = staticmethod(lambda: 1)
    set_per_process_memory_fraction = staticmethod(lambda part, card: print(part))
"""


@pytest.mark.slow
def test_a_script_that_starts_both_libraries_gives_each_half(starts, tmp_path):
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    found = variables.trainer_variables(Allocation(5000, simulated=True), 1, 1, [tmp_path])
    assert python("import jax, torch; jax.devices()", found) == ["0.4531", "0.22655"]
    assert [(each["memory_fraction"], each["preallocate"]) for each in starts()] == [
        (0.22655, False)
    ]


@pytest.mark.slow
def test_jaxs_own_error_is_a_lack_of_memory():
    import jax

    with pytest.raises(jax.errors.JaxRuntimeError) as raised:
        jax.numpy.zeros((2**30, 2**28)).block_until_ready()
    assert is_out_of_memory(raised.value)


def runs_of(uses_jax, facts=None, **params):
    runs = prepare(tiny(params, seeds=2)).runs
    env = replace(runs[0].env, facts=replace(runs[0].env.facts, uses_jax=uses_jax, **facts or {}))
    return [replace(run, env=env, config=replace(run.config, env=env)) for run in runs]


def request_for(runs, share, reserved=5000, simulated=False):
    trial_spec = TrialSpec((Job(runs[0], None),), Allocation(share, simulated), "", None, 0)
    return TrialRequest(trial_spec, Planner([NODE]).trial(runs, reserved).bundles)


def test_only_a_real_share_lets_jax_onto_the_card_and_env_processes_never_do():
    assert request_for(runs_of(True), 2500).jax_share == 2500
    assert request_for(runs_of(True), 2500, simulated=True).jax_share == 0
    assert request_for(runs_of(True, num_env_processes=2), 2500).jax_share == 0
    assert request_for(runs_of(True, num_learners=1), 2500).jax_share == 0


@pytest.mark.parametrize("uses_jax", [False, True])
def test_an_actor_with_jax_is_not_handed_to_a_trial_with_another_share(uses_jax):
    """All three reserve half of the card, as when reservations are widened."""
    from ray.tune import PlacementGroupFactory

    runs = runs_of(uses_jax)
    first, same, other = (
        PlacementGroupFactory(request_for(runs, share).for_ray()) for share in (2500, 2500, 5000)
    )
    assert first == same
    assert (first == other) != uses_jax


def test_the_planner_stacks_fewer_runs_and_reserves_more_where_jax_shares_the_card():
    planner = Planner([NODE], prepare(tiny(packing={"max_stack": 4096})).spec.packing)
    plain, with_jax = (runs_of(each, num_gpus=0.25, train_batch_size=2**16) for each in (0, 1))
    assert planner.sizing(with_jax[0], 1)[1] < planner.sizing(plain[0], 1)[1] / 2
    assert request_for(with_jax, 0).bundles[0].memory > request_for(plain, 0).bundles[0].memory


def test_a_jax_envs_state_counts_in_a_cards_memory_and_in_a_cpus_time():
    small, large = (runs_of(True, {"is_jax": True, "state_bytes": n})[0] for n in (16, 2**20))
    on_card, on_cpu = ([estimated_cost(run, each) for run in (small, large)] for each in (1, 0))
    assert on_card[1].memory_per_run > on_card[0].memory_per_run + 2**20
    assert on_card[1].seconds_per_run == on_card[0].seconds_per_run
    assert on_cpu[1].seconds_per_run > 10 * on_cpu[0].seconds_per_run
