# RL Zoo's settings. Needs Box2D.
env: LunarLander-v3
preset: sb3
params:
  num_envs_per_env_runner: 16
  train_batch_size: 16384
  num_epochs: 4
  gamma: 0.999
  lambda: 0.98
  entropy_coeff: 0.01
  evaluation_interval: 62
  evaluation_duration: 100
seeds: 4
stop: {iterations: 62}
