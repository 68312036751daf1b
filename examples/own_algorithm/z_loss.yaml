# PPO with a loss term of one's own. Its weight is searched, and the rate follows a cosine.
env: Acrobot-v1
algorithm: z_loss.py:ZLossPPO
preset: fast
params:
  z_coeff: {grid: [0, 1e-3, 1e-1]}
schedules:
  lr: {cosine: {to: 0.1, warmup: 0.05}}
seeds: 3
stop: {steps: 50_000}
