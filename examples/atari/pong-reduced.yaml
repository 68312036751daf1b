# pong.yaml cut down to two CPU cores. It shows that all parts work and repeat; it learns nothing yet.
name: pong-reduced
env: ALE/Pong-v5
env_config: {repeat_action_probability: 0, frameskip: 4, noop_max: 30, stack_num: 4}
params:
  model: nature_cnn
  vf_share_layers: true
  num_envs_per_env_runner: 8
  train_batch_size: 512
  minibatch_size: 256
  num_epochs: 3
  lr: 2.5e-4
  lr_schedule: linear
  adam_epsilon: 1e-6
  weight_decay: 0
  clip_param: 0.1
  clip_schedule: linear
  gamma: 0.99
  lambda: 0.95
  vf_loss_coeff: 1
  vf_clip_param: null
  entropy_coeff: 0.01
  use_kl_loss: false
  grad_clip: 0.5
  recompute_advantages: true
  terminal_on_life_loss: true
  clip_rewards: true
  evaluation_interval: 8
  evaluation_duration: 1
  evaluation_max_steps: 1000
  evaluation_video: true
  num_gpus: 0
seeds: 2
stop: {steps: 10_000, window: 4}
checks: {reruns: 1}
