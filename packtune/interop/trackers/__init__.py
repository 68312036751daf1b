"""Sends runs to Weights & Biases and MLflow while they train."""
