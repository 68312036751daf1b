"""A CartPole that reads its physics from a named Ray actor."""

import ray
from gymnasium.envs.classic_control import CartPoleEnv

NAME = "parameter-server"


@ray.remote(num_cpus=0)
class ParameterServer:
    def masses(self):
        return {"cart": 1.2, "pole": 0.08}


def start_parameter_server():
    """The spec's `setup`. What it returns is kept until the sweep ends, and so is the actor."""
    return ParameterServer.options(name=NAME).remote()


class SharedPhysicsCartPole(CartPoleEnv):
    def __init__(self):
        super().__init__()
        masses = ray.get(ray.get_actor(NAME).masses.remote())
        self.masscart, self.masspole = masses["cart"], masses["pole"]
        self.total_mass = self.masscart + self.masspole
        self.polemass_length = self.masspole * self.length
