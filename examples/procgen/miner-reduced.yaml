# miner.yaml cut down to two CPU cores. It shows that all parts work and repeat; it learns nothing yet.
name: miner-reduced
env: Procgen/MinerEasy-v0
algorithm: PPG
params:
  model: impala_cnn
  cnn_channels: [16, 32, 32]
  cnn_hidden: 256
  num_envs_per_env_runner: 8
  train_batch_size: 512
  updates_per_batch: 4
  max_minibatch_size: 64
  gamma: 0.996
  lambda: 0.95
  clip_param: 0.2
  entropy_coeff: 0.01
  lr: 5e-4
  value_lr: 1e-3
  aux_lr: 5e-4
  lr_schedule: linear
  final_lr: 5e-5
  skips: 1
  n_pi: 2
  retune_epochs: 2
  num_retunes: 15
  aux_sampling: rollouts
  aux_minibatch_size: 128
  augment: true
  normalize_rewards: true
  restore_best: true
  num_gpus: 0
seeds: 2
stop: {steps: 3000, window: 4}
checks: {reruns: 1}
