# Self-play, ranked by a tournament. The rate of 1e-7 learns nothing, and comes last.
name: tic-tac-toe
env: pettingzoo.classic.tictactoe_v3:env
self_play: {opponent: random, pool: 16}
preset: fast
params:
  lr: {grid: [1e-7, 1e-3, 4e-3]}
  lr_schedule: linear
seeds: 3
stop: {steps: 100_000}
