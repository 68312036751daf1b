"""The algorithms of the fused engine, named as text so that planning does not import torch."""

FUSED_ALGORITHMS = {
    "PPO": "packtune.engines.fused.algorithms.ppo:PPO",
    "recurrent PPO": "packtune.engines.fused.algorithms.recurrent_ppo:RecurrentPPO",
    "PPG": "packtune.engines.fused.algorithms.ppg:PPG",
    "DQN": "packtune.engines.fused.algorithms.dqn:DQN",
    "SAC": "packtune.engines.fused.algorithms.sac:SAC",
    "TD3": "packtune.engines.fused.algorithms.td3:TD3",
}
