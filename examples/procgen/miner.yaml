# Phasic policy gradient on Procgen, after a NeurIPS 2020 competition entry and Cobbe et al. 2020.
# It needs packtune[envpool], Qt 5 and about 12 GB of host memory, and is meant for a GPU.
name: miner
env: Procgen/MinerEasy-v0
algorithm: PPG
params:
  model: impala_cnn
  cnn_channels: [32, 64, 64]
  cnn_hidden: 512
  num_envs_per_env_runner: 112
  train_batch_size: 28_672
  updates_per_batch: 8
  max_minibatch_size: 1000
  gamma: 0.996
  lambda: 0.95
  clip_param: 0.2
  entropy_coeff: 0.01
  lr: 5e-4
  value_lr: 1e-3
  aux_lr: 5e-4
  lr_schedule: linear
  final_lr: 5e-5
  skips: 2
  n_pi: 16
  retune_epochs: 7
  num_retunes: 15
  aux_sampling: rollouts
  aux_minibatch_size: 1024
  aux_precision: fp16-mixed
  augment: true
  normalize_rewards: true
  restore_best: true
stop: {steps: 8_000_000, seconds: 7200}
recovery: {checkpoint_seconds: 600, checkpoint_disk: 20GiB}
