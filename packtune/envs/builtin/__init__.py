"""The torch envs that come with packtune."""
