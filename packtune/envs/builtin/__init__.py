"""The envs that packtune brings, and the emulators that it has ids for."""
