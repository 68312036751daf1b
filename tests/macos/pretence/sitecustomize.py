"""With this folder on PYTHONPATH, packtune's code finds what it would on a Mac, in every process.

It sees the platform `darwin`, and none of the names and files that only Linux has. So do the parts
of Ray that set up a node and look for Apple's GPU. All other libraries still run as on Linux.
"""

import builtins
import os
import platform
import resource
import select
import signal
import socket
import subprocess
import sys
import types

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKTUNE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))), "packtune", "")
_OF_RAY = ("ray._private.services", "ray._private.accelerators.apple_gpu")
_STANDARD, _OTHERS = os.path.dirname(os.__file__), "site-packages"
_LINUX_FOLDERS = ("/proc/", "/sys/", "/dev/shm/")
_LINUX_NAMES = {
    os: "sched_getaffinity sched_setaffinity waitid memfd_create eventfd pidfd_open pipe2 splice "
    "fdatasync posix_fadvise posix_fallocate copy_file_range getrandom getxattr setxattr O_TMPFILE",
    signal: "sigtimedwait sigwaitinfo pidfd_send_signal SIGRTMIN SIGPWR",
    select: "epoll",
    socket: "SO_PEERCRED SOCK_CLOEXEC TCP_KEEPIDLE",
    resource: "prlimit RUSAGE_THREAD",
}
_ANSWERS = {
    "sysctl": "machdep.cpu.brand_string: Apple M3\nhw.optional.arm.FEAT_BF16: 1\n",
    "xcode-select": "/Library/Developer/CommandLineTools\n",
    "system_profiler": "Chip: Apple M3\nMetal Support: Metal 3\n",
}


class _Seen(types.ModuleType):
    """A module with some names `replaced`, and without Linux's own."""

    def __init__(self, module, **replaced):
        hidden = _LINUX_NAMES.get(module, "").split()
        vars(self).update(replaced, _module=module, _hidden=hidden, __name__=module.__name__)

    def __getattr__(self, name):
        if name in self._hidden:
            raise AttributeError(f"on macOS, {self.__name__} has no {name}")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def _run(command, **options):
    if answer := _ANSWERS.get(os.path.basename(command[0])):
        return subprocess.CompletedProcess(command, 0, answer, "")
    return subprocess.run(command, **options)


class _Popen(subprocess.Popen):
    def __init__(self, command, **options):
        """A Python that is isolated would not load this file."""
        super().__init__(["-P" if each == "-IS" else each for each in command], **options)


_SEEN = {module: _Seen(module) for module in _LINUX_NAMES} | {
    sys: _Seen(sys, platform="darwin"),
    subprocess: _Seen(subprocess, run=_run, Popen=_Popen),
    platform: _Seen(platform, system=lambda: "Darwin"),
}
# The kernels are still built for the real processor.
_SEEN_BY_RAY = _SEEN | {platform: _Seen(platform, system=lambda: "Darwin", machine=lambda: "arm64")}
_real_import, _real_stat = builtins.__import__, os.stat


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    module, importer = _real_import(name, globals, locals, fromlist, level), globals or {}
    if str(importer.get("__file__")).startswith(_PACKTUNE):
        return _SEEN.get(module, module)
    return _SEEN_BY_RAY.get(module, module) if importer.get("__name__") in _OF_RAY else module


def _is_packtunes_call():
    frame = sys._getframe()
    while frame:
        file, frame = frame.f_code.co_filename, frame.f_back
        is_standard = file.startswith((_STANDARD, "<frozen")) and _OTHERS not in file
        if file != __file__ and not is_standard:
            return file.startswith(_PACKTUNE)
    return False


def _refuse_linuxs(path):
    is_linuxs = isinstance(path, str | os.PathLike) and f"{path}/".startswith(_LINUX_FOLDERS)
    if is_linuxs and _is_packtunes_call():
        raise FileNotFoundError(2, "macOS has no such file", path)


def _on_audit_event(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        _refuse_linuxs(arguments[0])
    elif event == "ctypes.dlsym" and arguments[1] == "prctl" and _is_packtunes_call():
        raise AttributeError("macOS has no prctl")


def _stat(path, **options):
    _refuse_linuxs(path)
    return _real_stat(path, **options)


builtins.__import__, os.stat = _import, _stat
for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
    abilities.add(_stat)
sys.addaudithook(_on_audit_event)
