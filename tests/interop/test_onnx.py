"""onnxruntime plays `policy.onnx` as `load_policy` plays the policy."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import packtune
from tests.helpers import tiny, tiny_replay, train

pytestmark = pytest.mark.slow


class Noise(gym.Env):
    """Its observations and masks are random, and its spaces are as named."""

    def __init__(self, sees="vector", takes="discrete"):
        self.observation_space = {
            "vector": Box(-30, 50, (2, 3)),
            "image": Box(0, 255, (3, 36, 36), np.uint8),
            "dict": Dict(cell=Discrete(5), speed=Box(-9, 9, (2,))),
        }[sees]
        self.action_space = {
            "discrete": Discrete(9, start=-2),
            "box": Box(np.float32([1, -40]), np.float32([2, 10])),
            "dict": Dict(gear=MultiDiscrete([3, 4]), push=Box(0, 3, (2,)), n=Box(0, 90, (1,), int)),
        }[takes]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ends = self.np_random.random(2)
        return self.observation_space.sample(), reward, bool(ends < 0.1), False, {}


class Masked(Noise):
    def action_masks(self):
        return (self.np_random.random(9) < 0.4) | (np.arange(9) == 8)


LONG = pytest.mark.long
CASES = {
    "mlp": (tiny({"normalize_observations": True}), Noise, {"takes": "box"}),
    "cnn": (
        tiny({"cnn_channels": [4, 4, 4], "cnn_hidden": 16}),
        Noise,
        {"sees": "image", "takes": "box"},
    ),
    "masked": (tiny({"action_mask": True}), Masked, {}),
    "recurrent": (
        tiny({"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}),
        Noise,
        {"takes": "box"},
    ),
    "nested": (tiny(), Noise, {"sees": "dict", "takes": "dict"}),
    "dqn": (tiny_replay("DQN", {"n_step": 3, "action_mask": True}), Masked, {}),
    "sac": (tiny_replay("SAC"), Noise, {"takes": "box"}),
    "impala": (
        tiny({"model": "impala_cnn", "cnn_channels": [4]}),
        Noise,
        {"sees": "image", "takes": "box"},
    ),
    "rllib": (tiny(engine="rllib"), Noise, {"takes": "box"}),
    "rllib discrete": (tiny(engine="rllib"), Noise, {}),
}


@pytest.mark.parametrize(
    "case",
    [
        *list(CASES)[:5],
        *(pytest.param(name, marks=LONG) for name in ("dqn", "sac", "impala")),
        *(pytest.param(name, marks=[LONG, pytest.mark.ray]) for name in list(CASES)[-2:]),
    ],
)
@pytest.mark.long_except("masked", "recurrent")
def test_onnxruntime_takes_the_actions_of_load_policy(tmp_path, case):
    spec, kind, settings = CASES[case]
    train(spec | {"env": f"{__file__}:{kind.__name__}", "env_config": settings}, tmp_path / "out")
    remarks = packtune.export(tmp_path / "out", tmp_path / "best")
    assert not [each for each in remarks if "policy.onnx" in each]
    content, env = (tmp_path / "best" / "policy.onnx").read_bytes(), kind(**settings)
    assert b"packtune/" not in content
    session, policy = (
        onnxruntime.InferenceSession(content),
        packtune.load_policy(tmp_path / "best", env),
    )
    shapes = {each.name: each.shape for each in session.get_inputs()}
    assert ("memory" in shapes, "action_mask" in shapes) == (case == "recurrent", kind is Masked)
    names, seen, taken = [each.name for each in session.get_outputs()], env.reset(seed=0)[0], set()
    inputs = {"memory": np.zeros(shapes["memory"], np.float32)} if "memory" in shapes else {}
    for _ in range(50):
        mask = env.action_masks() if kind is Masked else None
        flat = gym.spaces.flatten(env.observation_space, seen).astype(np.float32)
        inputs["observation"] = (flat if isinstance(seen, dict) else seen)[None]
        inputs |= {} if mask is None else {"action_mask": mask[None]}
        outputs, action = (
            dict(zip(names, session.run(None, inputs), strict=True)),
            policy(seen, mask),
        )
        inputs |= {"memory": outputs.pop("next_memory")} if "memory" in shapes else {}
        named = (
            {f"action.{k}": v for k, v in action.items()}
            if case == "nested"
            else {"action": action}
        )
        assert outputs.keys() == named.keys()
        for name, each in named.items():
            np.testing.assert_allclose(outputs[name][0], each, rtol=1e-5, atol=1e-5)
        taken.add(repr(action))
        seen = env.step(action)[0]
    assert len(taken) > 1
