# Phasic policy gradient on vector observations. Its runs stack, as PPO's do.
name: ppg-cartpole
env: CartPole-v1
algorithm: PPG
params:
  lr: 2e-3
  gamma: 0.99
  fcnet_hiddens: [64, 64]
  num_envs_per_env_runner: 16
  train_batch_size: 1024
  normalize_rewards: true
  value_lr: 5e-3
  skips: 0
  n_pi: 4
  retune_epochs: 3
  num_retunes: null
  aux_minibatch_size: 256
seeds: 3
stop: {steps: 300_000, reward: 450}
checks: {reward: 450}
