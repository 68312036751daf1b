# RL Zoo's settings.
env: Pendulum-v1
algorithm: SAC
preset: sb3
params:
  actor_lr: 1e-3
  critic_lr: 1e-3
  alpha_lr: 1e-3
  evaluation_interval: 200
  evaluation_duration: 750
seeds: 4
stop: {iterations: 200}   # of 100 steps
