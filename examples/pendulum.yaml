# Continuous actions, with normalised rewards and a falling learning rate.
name: pendulum
env: Pendulum-v1
params:
  lr: {grid: [1e-3, 3e-3]}
  lr_schedule: linear
  gamma: 0.9
  lambda: 0.95
  clip_param: 0.2
  use_kl_loss: false
  vf_clip_param: null
  vf_loss_coeff: 0.5
  grad_clip: 0.5
  normalize_rewards: true
  free_log_std: true
  num_envs_per_env_runner: 16
  train_batch_size: 4096
  minibatch_size: 128
  num_epochs: 10
  fcnet_hiddens: [64, 64]
seeds: 3
stop: {steps: 400_000, reward: -300}
checks:
  reward: {target: -300, within_steps: 400_000}
