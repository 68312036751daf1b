# The score is the sum over both agents. Each policy's own return is a metric.
rllib_config: two_policies.py:config
params:
  lr: {grid: [1e-5, 3e-3]}
  model_config.fcnet_activation: relu
search: {objective: metrics.left}
seeds: 3
stop: {steps: 8000}
