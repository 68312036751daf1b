# MinAtar's Breakout in JAX: one call steps the envs of all runs. It needs packtune[gymnax].
name: minatar
env: gymnax/Breakout-MinAtar
env_config: {max_steps_in_episode: 1000}  # one of the env's EnvParams
preset: fast
params:
  lr: {grid: [1.5e-3, 4e-3]}
seeds: 2
stop: {steps: 500_000}
