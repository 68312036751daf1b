# RL Zoo's settings.
env: CartPole-v1
algorithm: DQN
preset: sb3
params:
  lr: 2.3e-3
  fcnet_hiddens: [256, 256]
  train_batch_size: 64
  replay_capacity: 100_000
  num_steps_sampled_before_learning_starts: 1000
  target_network_update_freq: 10
  train_frequency: 256
  gradient_steps: 128
  epsilon_steps: 8000
  final_epsilon: 0.04
  evaluation_interval: 49
  evaluation_duration: 100
seeds: 8
stop: {iterations: 49}   # of 1,024 steps
