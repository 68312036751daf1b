env: dock.py:Dock
env_config: {drag: 0.05}
params:
  lr: {grid: [1e-4, 1e-3, 1e-2]}
  gamma: {grid: [0.9, 0.99]}
  num_envs_per_env_runner: 16
  train_batch_size: 1024
  num_epochs: 4
  fcnet_hiddens: [32, 32]
seeds: 3
stop: {steps: 30_000}
