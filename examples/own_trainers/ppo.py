"""PPO in one file, for envs with discrete actions. It logs each episode to TensorBoard.

python ppo.py --env-id CartPole-v1 --learning-rate 1e-3 --total-timesteps 50000
"""

import argparse

import gymnasium as gym
import torch
from tensorboardX import SummaryWriter
from torch import nn
from torch.distributions import Categorical

ENVS, STEPS, EPOCHS, MINIBATCHES = 4, 128, 4, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def advantages_of(rewards, values, ended):
    """`values` has one more row than the others: that of the states after the last step."""
    found, later = torch.zeros_like(rewards), 0
    for step in reversed(range(STEPS)):
        discount = GAMMA * (1 - ended[step])
        error = rewards[step] + discount * values[step + 1] - values[step]
        found[step] = later = error + discount * LAMBDA * later
    return found


def train(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(args.seed)
    makers = [lambda: gym.make(args.env_id)] * ENVS
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    size = envs.single_observation_space.shape[0]
    actor, critic = mlp(size, envs.single_action_space.n).to(device), mlp(size, 1).to(device)
    weights = [*actor.parameters(), *critic.parameters()]
    optimiser = torch.optim.Adam(weights, args.learning_rate, eps=1e-5)
    writer = SummaryWriter(f"runs/{args.env_id}-{args.seed}", flush_secs=2)

    def tensor(array):
        return torch.as_tensor(array, dtype=torch.float32, device=device)

    seen, steps, returns = tensor(envs.reset(seed=ENVS * args.seed)[0]), 0, [0.0] * ENVS
    while steps < args.total_timesteps:
        rows = []
        for _ in range(STEPS):
            with torch.no_grad():
                policy = Categorical(logits=actor(seen))
            actions = policy.sample()
            after, rewards, terminated, truncated, _ = envs.step(actions.cpu().numpy())
            ended, steps = terminated | truncated, steps + ENVS
            rows.append((seen, actions, policy.log_prob(actions), tensor(rewards), tensor(ended)))
            seen, returns = tensor(after), returns + rewards
            for env in ended.nonzero()[0]:
                writer.add_scalar("charts/episodic_return", returns[env], steps)
                returns[env] = 0

        states, actions, old, rewards, ended = map(torch.stack, zip(*rows, strict=True))
        with torch.no_grad():
            values = critic(torch.cat([states, seen[None]]))[..., 0]
        advantages = advantages_of(rewards, values, ended)
        batch = [
            x.flatten(0, 1) for x in (states, actions, old, advantages, advantages + values[:-1])
        ]
        for _ in range(EPOCHS):
            for picks in torch.randperm(ENVS * STEPS).chunk(MINIBATCHES):
                states, actions, old, advantages, targets = (each[picks] for each in batch)
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
                policy = Categorical(logits=actor(states))
                ratio = (policy.log_prob(actions) - old).exp()
                gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                value_loss = (critic(states)[:, 0] - targets).square().mean()
                optimiser.zero_grad()
                (value_loss / 4 - (gain + args.ent_coef * policy.entropy()).mean()).backward()
                nn.utils.clip_grad_norm_(weights, 0.5)
                optimiser.step()
        writer.add_scalar("losses/value_loss", value_loss.item(), steps)
    writer.close()
    torch.save(actor.state_dict(), "actor.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-id", default="CartPole-v1")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--ent-coef", type=float, default=0.01)
    parser.add_argument("--total-timesteps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=1)
    train(parser.parse_args())
