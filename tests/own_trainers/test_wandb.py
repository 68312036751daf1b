"""Scripts that use the real wandb package, with no account. None of them may reach a server."""

import json
import select
import socket

import pytest

import packtune
from tests.own_trainers.scripts import files_with, only_run, script, sweep, work_file

pytestmark = pytest.mark.usefixtures("without_ray", "unvisited_server")


@pytest.fixture
def unvisited_server(monkeypatch, tmp_path_factory):
    """Stands in for W&B's server, and for a proxy to any other."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("WANDB_BASE_URL", "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        for name in ("WANDB_API_KEY", "PACKTUNE_WANDB"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield
        assert not select.select([server], [], [], 0)[0]


FOR_AN_AGENT = """
import wandb
assert wandb.login(key="0" * 40, relogin=True)
defaults = {"lr": 1, "seed": 42, "net": {"width": 1, "depth": 2}, "scale": 0.5}
with wandb.init(mode="online", project="mine", config=defaults) as run:
    wandb.config.update({"lr": 2})
    config = wandb.config
    print(config.token, config["net"], run.config.get("total"))
    seen = {name: repr(value) for name, value in dict(config).items() if name != "token"}
    seen["net"] = repr(sorted(config.net.items()))
    json.dump(seen, open(os.path.join(run.dir, "seen.json"), "w"))
    wandb.log({"return": 1, "steps": 7}, step=500)
    run.log({"return": 10 * config.lr, "eval": {"cost": 3}, "text": "x"}, step=1000)
"""


def test_a_script_for_an_agent_gets_its_config_and_gives_its_score(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    params = {"lr": {"grid": [5]}, "net.width": 64, "total": 1e6, "scale": 1.0}
    params["token"] = {"from_env": "MY_TOKEN"}
    keys = {"params": params, "seeds": [7], "metrics": ["eval.cost"]}
    run = only_run(script(tmp_path, FOR_AN_AGENT, score="return", **keys))
    found = run["score"], run["steps"], run["metrics.eval.cost"], run["notes"]
    assert found == (50, 1000, 3, ()), run["error"]
    assert json.loads(work_file(tmp_path, "files/wandb/*/files/seen.json").read_text()) == {
        "lr": "5",
        "seed": "7",
        "net": "[('depth', 2), ('width', 64)]",
        "scale": "1.0",
        "total": "1000000",
    }
    assert files_with(tmp_path / "out", "from-the-environment") == []


def test_a_parameter_that_the_script_only_prints_fails_the_run(tmp_path):
    body = "import wandb; print(wandb.init(config={'lr': 1}).config); wandb.log({'score': 1})"
    error = only_run(script(tmp_path, body, params={"lr": {"grid": [5]}}))["error"]
    assert "has not read lr from wandb.config" in error


def test_wandb_may_lie_in_a_module_of_the_script_but_must_be_started(tmp_path):
    (tmp_path / "tracking.py").write_text("def start(): import wandb")
    spec = script(tmp_path, "import tracking\nsay(1, score=1)", params={"lr": {"grid": [5]}})
    assert "never gets lr, as it has not called wandb.init" in only_run(spec)["error"]
    (tmp_path / "tracking.py").write_text("")
    with pytest.raises(packtune.BadInput, match="the command never gets it"):
        packtune.expand(spec)
    with pytest.raises(packtune.BadInput, match=r"to script\.settings"):
        packtune.expand(spec, overrides=["script.settings={other: 1}"])


OWN_AGENT = """
import wandb
def train():
    wandb.init()
    assert "seed" not in list(wandb.config.keys())
    for epoch in range(3):
        wandb.log({"loss": 1}, commit=False)
        wandb.log({"score": wandb.config["a.b"] + epoch})
wandb.agent(wandb.sweep({"method": "grid"}), function=train, count=5)
"""


def test_a_script_may_start_its_own_agent_and_log_without_steps(tmp_path):
    spec = script(tmp_path, OWN_AGENT, params={"x": {"grid": [10]}}, stop={"steps": 1000})
    run = only_run(spec, 'script.settings={a.b: "{x}"}')
    assert (run["score"], run["steps"], run["ended_early"]) == (12, 3, False), run["error"]
    assert "calls count as steps" in run["notes"][0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "outcome"),
    [("momentum", "never read momentum from wandb.config"), ("momentun", "mean 'momentum'")],
)
def test_a_parameter_that_a_run_skips_is_noted_and_a_misspelt_one_fails(tmp_path, name, outcome):
    body = """
    import wandb
    wandb.init(config={"momentum": 0}, mode="disabled").define_metric("*", step_metric="frames")
    wandb.log({"frames": 80})
    wandb.summary["score"] = wandb.config.lr
    """
    run = only_run(script(tmp_path, body, params={"lr": {"grid": [5]}, name: {"grid": [1]}}))
    if name == "momentum":
        assert (run["score"], run["steps"], outcome in run["notes"][0]) == (5, 80, True)
    else:
        assert outcome in run["error"]


TRACKS_AS_CLEANRL = """
import dataclasses, tyro
from torch.utils.tensorboard import SummaryWriter
@dataclasses.dataclass
class Args:
    track: bool = False
    learning_rate: float = 0.1
    seed: int = 1
args = tyro.cli(Args)
if args.track:
    import wandb
    wandb.init(project="p", entity=None, sync_tensorboard=True, config=vars(args), save_code=True)
writer = SummaryWriter("runs/a")
writer.add_text("hyperparameters", str(args))
for n in range(1, 11):
    writer.add_scalar("charts/episodic_return", args.learning_rate * n, 100 * n)
    print(f"global_step={100 * n}, episodic_return={args.learning_rate * n}")
writer.close()
"""


@pytest.mark.long
def test_a_script_that_syncs_tensorboard_is_read_once(tmp_path):
    arguments = "--track", "--learning-rate={lr}", "--seed={seed}"
    keys = {"score": "charts/episodic_return", "params": {"lr": {"grid": [10]}}}
    done = sweep(script(tmp_path, TRACKS_AS_CLEANRL, *arguments, **keys))
    assert done.runs[["score", "steps", "episodes"]].to_numpy().tolist() == [[100, 1000, 10]]
    assert work_file(tmp_path, "files/wandb/offline-run-*/files/**/*tfevents*").is_symlink()
