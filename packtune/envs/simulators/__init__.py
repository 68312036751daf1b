"""Simulators: stateful vector envs whose arrays lie on a device, of which a process holds one."""
