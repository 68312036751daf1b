"""Plans against what a real two-node cluster does."""

import json
import random
import subprocess

import pytest

import analysis
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import PACKTUNE, most_at_once, probe, tiny, wait_for

NODES = [Node(name, cpus=4, gpus=2, memory=8 * 2**30, simulated=True) for name in "ab"]
PLACE = """
from ray.util.placement_group import placement_group, remove_placement_group
for bundles, planned in {plans}:
    groups, placed = [], 0
    for patience in [30] * planned + [0.5]:
        groups.append(placement_group(bundles))
        placed += groups[-1].wait(patience)
    print(placed)
    for group in groups:
        remove_placement_group(group)
    while ray.available_resources().get("CPU") != 8 or ray.available_resources().get("GPU") != 4:
        time.sleep(0.05)
"""


def test_sampled_plans_agree_with_what_ray_places(cluster):
    """Ray places all that a plan starts at once, and not one trial more."""
    draw, plans = random.Random(0), []
    for _ in range(20):
        params = {
            "num_gpus": draw.choice([0.15, 0.25, 0.3, "1/3", 0.4, 0.6, 0.75, 1, 2]),
            "num_env_runners": draw.choice([0, 0, 1, 2]),
            "num_gpus_per_env_runner": draw.choice([0, 0.1, 0.25]),
            "num_cpus_for_main_process": draw.choice([0.25, 1]),
            "num_cpus_per_env_runner": draw.choice([0.25, 1]),
        }
        prepared = prepare(tiny(params, engine="rllib", seeds=40))
        plan = prepared.plan(NODES)[1]
        bundles = [bundle.for_ray() for bundle in plan.trials[0].bundles]
        plans.append((bundles, len(plan.placements)))
    placed = cluster.python(PLACE.format(plans=plans)).split()
    assert list(map(int, placed)) == [planned for _, planned in plans]


def attached(tmp_path, cluster, name, spec):
    (path := tmp_path / f"{name}.json").write_text(json.dumps(spec))
    command = ["run", path, "--out", tmp_path / name, "--address", cluster.address]
    command = [*PACKTUNE, *map(str, command), "--simulate-gpus", "4"]
    return subprocess.Popen(command, env=cluster.env, stdout=subprocess.DEVNULL)


def gated(tmp_path, params, **keys):
    config = {"gate": str(tmp_path / "gate")}
    return tiny(params, env=probe("Gated"), env_config=config, stop={"iterations": 1}, **keys)


def started(tmp_path):
    return len(list(tmp_path.glob("*/runs/*.json")))


@pytest.mark.long
def test_a_large_waiting_trial_holds_back_no_small_one(tmp_path, cluster):
    """On the two H100s, two of 0.6 run and a third waits. Both of 0.4 must run beside them."""
    packing = {"accelerator": "H100", "max_stack": 1}
    spec = gated(tmp_path, {"num_gpus": {"grid": [0.6, 0.4]}}, seeds=3, packing=packing)
    with attached(tmp_path, cluster, "mixed", spec) as driver:
        try:
            wait_for(lambda: started(tmp_path) == 4, seconds=240)
            runs = analysis.load(tmp_path / "mixed").runs
        finally:
            (tmp_path / "gate").touch()
    assert runs.groupby("gpu_ids")["num_gpus"].sum().to_dict() == {(0,): 1, (1,): 1}
    assert (driver.returncode, analysis.load(tmp_path / "mixed").runs["node"].nunique()) == (0, 1)
    assert cluster.python("print(len(ray.nodes()))"), "the cluster is still up"


@pytest.mark.long
def test_two_sweeps_share_the_cluster_under_their_caps(tmp_path, cluster):
    caps = {"by_gpus": {"max_gpus": 1}, "by_trials": {"max_trials": 1}}
    specs = {
        n: gated(tmp_path, {"num_gpus": 0.5}, seeds=3, packing=c | {"max_stack": 1})
        for n, c in caps.items()
    }
    drivers = [attached(tmp_path, cluster, name, spec) for name, spec in specs.items()]
    try:
        wait_for(lambda: started(tmp_path) == 3, seconds=240)
    finally:
        (tmp_path / "gate").touch()
        statuses = [driver.wait(300) for driver in drivers]  # or they would disturb the next test
    assert statuses == [0, 0]
    assert [most_at_once(analysis.load(tmp_path / name).runs) for name in caps] == [2, 1]
