# RLlib's deterministic-training example: one run, trained twice and compared bit for bit.
# To give the learner and the runner GPU shares: --set num_gpus=0.5 --set num_gpus_per_env_runner=0.25
name: deterministic
env: shared_physics.py:SharedPhysicsCartPole
setup: shared_physics.py:start_parameter_server
params:
  num_gpus: 0
  num_env_runners: 1
  num_envs_per_env_runner: 2
  rollout_fragment_length: 50
  train_batch_size: 100
  minibatch_size: 10
  num_epochs: 5
seeds: [42]
stop: {iterations: 2}
checks: {reruns: 1}
