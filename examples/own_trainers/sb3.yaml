# Needs pip install stable-baselines3.
trainer: sb3.py:train
env: CartPole-v1
params:
  learning_rate: {grid: [1e-5, 1e-3]}
  n_epochs: 4
seeds: 3
stop: {steps: 20_480}
