# Four learning rates by three seeds. `make demo` runs this.
name: cartpole-lr
env: CartPole-v1
algorithm: PPO
params:
  lr: {grid: [5e-3, 3e-3, 1e-3, 1e-4]}
  num_envs_per_env_runner: 16
  train_batch_size: 4096
  minibatch_size: 128
  num_epochs: 6
  vf_loss_coeff: 0.01
  fcnet_hiddens: [64, 64]
seeds: [1, 2, 3]
stop: {steps: 200_000, reward: 450}
checks: {reward: 450}
