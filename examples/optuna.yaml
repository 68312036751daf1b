# Optuna over three seeds a config, with halving, and the finalists confirmed on fresh seeds.
name: cartpole-optuna
env: CartPole-v1
params:
  lr: {loguniform: [1e-5, 1e-1]}
  gamma: {one_minus_loguniform: [0.8, 0.999]}
  lambda: {one_minus_loguniform: [0.5, 0.99]}
  use_kl_loss: {choice: [true, false]}
  kl_target: {loguniform: [0.003, 0.1]}   # has an effect only where use_kl_loss is true
  num_envs_per_env_runner: 16
  train_batch_size: 2048
  minibatch_size: 256
  num_epochs: 6
  vf_loss_coeff: 0.01
  fcnet_hiddens: [64, 64]
seeds: 3
search: {method: optuna, samples: 24, halving: true}
stop: {steps: 100_000}
checks: {reward: 450, confirm_seeds: 5}
