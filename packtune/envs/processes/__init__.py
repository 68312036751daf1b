"""Steps a trial's envs in processes of their own."""
