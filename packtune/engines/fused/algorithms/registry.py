"""The algorithms of the fused engine, named as text so that planning does not import torch."""

FUSED_ALGORITHMS = {
    "PPO": "packtune.engines.fused.algorithms.ppo:PPO",
    "recurrent PPO": "packtune.engines.fused.algorithms.recurrent_ppo:RecurrentPPO",
    "PPG": "packtune.engines.fused.algorithms.ppg:PPG",
}
