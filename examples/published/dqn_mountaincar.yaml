# RL Zoo's settings.
env: MountainCar-v0
algorithm: DQN
preset: sb3
params:
  lr: 4e-3
  gamma: 0.98
  fcnet_hiddens: [256, 256]
  train_batch_size: 128
  replay_capacity: 10_000
  num_steps_sampled_before_learning_starts: 1000
  target_network_update_freq: 600
  train_frequency: 16
  gradient_steps: 8
  epsilon_steps: 24_000
  final_epsilon: 0.07
  evaluation_interval: 120
  evaluation_duration: 100
seeds: 4
stop: {iterations: 120}   # of 1,008 steps
