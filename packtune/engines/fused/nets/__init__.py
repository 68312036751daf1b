"""A stack's policy and value nets, and the distributions that its actions are drawn from."""
