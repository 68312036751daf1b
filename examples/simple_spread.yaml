# Three agents learn to cover three landmarks, with and without a central value. Needs mpe2.
name: simple-spread
env: mpe2.simple_spread_v4:parallel_env
preset: fast
params:
  agents: shared
  central_value: {grid: [false, true]}
  lr: {grid: [5e-4, 1.5e-3]}
seeds: 3
stop: {steps: 300_000}
