"""The engines of a trainer that the user brings: a script, a function or an RLlib config."""
