# Three agents learn to cover three landmarks, with and without a central value. Needs mpe2.
name: simple-spread
env: mpe2.simple_spread_v4:parallel_env
preset: fast
params:
  gamma: {grid: [0.9, 0.95]}
  central_value: {grid: [false, true]}
seeds: 3
stop: {steps: 100_000}
