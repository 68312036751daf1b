# RL Zoo's settings.
env: Pendulum-v1
algorithm: TD3
preset: sb3
params:
  gamma: 0.98
  replay_capacity: 200_000
  num_steps_sampled_before_learning_starts: 10_000
  exploration_noise: 0.1
  evaluation_interval: 200
  evaluation_duration: 750
seeds: 4
stop: {iterations: 200}   # of 100 steps
