"""An RLlib config in which two agents each balance a pole, with a policy each."""

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole


def policy_of(agent, episode, **more):
    return ("left", "right")[agent]


def config():
    return (
        PPOConfig()
        .environment(MultiAgentCartPole, env_config={"num_agents": 2})
        .multi_agent(policies={"left", "right"}, policy_mapping_fn=policy_of)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=1000, num_epochs=4, vf_loss_coeff=0.01)
        .rl_module(model_config={"fcnet_hiddens": [32]})
    )
