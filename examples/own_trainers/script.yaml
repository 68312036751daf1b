# ppo.py knows nothing of packtune. To try a share: --set num_gpus=0.25 --simulate-gpus 1
script:
  command: [python, ppo.py, "--learning-rate={lr}", "--seed={seed}", "--total-timesteps={steps}"]
  score: charts/episodic_return
params:
  lr: {grid: [3e-5, 2.5e-3]}
metrics: [losses/value_loss]
seeds: 3
stop: {steps: 30_000}
