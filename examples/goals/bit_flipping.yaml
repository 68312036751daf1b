# Hindsight replay solves 15-bit flipping, where plain DQN never learns. See docs/guides/goals.md.
env: bit_flipping.py:BitFlipping
env_config: {bits: 15}
algorithm: DQN
preset: fast
params:
  her: {grid: [true, false]}
  n_step: 1
metrics: [is_success]
search: {objective: evaluation.is_success}
seeds: 3
stop: {steps: 40_000}
