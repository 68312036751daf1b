"""A user's algorithm and modules reach real workers, from a file or from the program itself."""

from torch import nn

import packtune
from tests.helpers import fingerprints, tiny

FILE = """\
import packtune
from weights import WEIGHT

class MyPPO(packtune.PPO):
    pull: float = packtune.number(0.0, "")

    def extra_loss(self, batch):
        return WEIGHT * self.pull + 1e-12 * batch.values.mean()
"""


def extra_losses(sweep):
    history = sweep.history.merge(sweep.runs[["run_id", "pull"]].drop_duplicates())
    return dict(history.groupby("pull")["extra_loss"].mean())


def test_a_files_algorithm_trains_as_one_stack_and_is_read_without_the_file(tmp_path):
    (tmp_path / "own_ppo.py").write_text(FILE)
    (tmp_path / "weights.py").write_text("WEIGHT = 2")
    spec = tiny({"pull": {"grid": [1, 3]}}, algorithm=f"{tmp_path}/own_ppo.py:MyPPO")
    packtune.run(spec | {"packing": {"max_trials": 1}}, tmp_path / "out", simulate_gpus=1)
    (tmp_path / "own_ppo.py").unlink()
    sweep = packtune.load(tmp_path / "out")
    assert extra_losses(sweep) == {1: 2, 3: 6}
    assert list(sweep.runs["stack_size"]) == [2, 2]
    assert {f"{tmp_path}/own_ppo.py", "weights.py"} <= sweep.runs["code"][0].keys()


def test_a_programs_own_classes_train_and_are_named_again_to_extend(tmp_path):
    class MyPPO(packtune.PPO):
        pull: "float" = packtune.number(5, "")

        def extra_loss(self, batch):
            return self.pull + 1e-12 * batch.values.mean()

    class Net(nn.Sequential):
        def __init__(self, shape, width):
            super().__init__(nn.Linear(*shape, width), nn.Tanh())

    params = {"model": Net, "critic": Net, "model_config.width": 8}
    spec = tiny(params, algorithm=MyPPO, stop={"steps": 256}, final_evaluation={"episodes": 2})
    sweep = packtune.run(spec, tmp_path, simulate_gpus=1)
    assert extra_losses(sweep) == {5: 5}
    assert sweep.runs["evaluation.score"].item() > 0
    longer = packtune.extend(tmp_path, top=1, steps=512, spec=spec, simulate_gpus=1)
    assert longer.runs["steps"].item() >= 512
    assert fingerprints(longer) != fingerprints(sweep)
