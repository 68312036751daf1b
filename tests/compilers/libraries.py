"""What the kernels' bindings need of a `ctypes.CDLL`, for a library that an emulator runs."""

import ctypes


class EmulatedLibrary:
    """`run` is given a function's name, and its arguments as whole numbers."""

    def __init__(self, run):
        self._run = run

    def __getattr__(self, name):
        def call(*arguments):
            assert len(arguments) == len(call.argtypes)
            words = [
                ctypes.addressof(each) if isinstance(each, ctypes.Structure) else int(each or 0)
                for each in arguments
            ]
            result = self._run(name, words)
            return result if call.restype else None

        setattr(self, name, call)
        return call
