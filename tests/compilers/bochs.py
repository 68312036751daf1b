"""Stands in for `ctypes.CDLL` on a library that was built for AVX-512: Bochs runs its functions.

qemu has no AVX-512. Bochs's processor runs within this process and sees its memory at the same
addresses, so the library is loaded as usual and nothing is copied.
"""

import atexit
import ctypes
import mmap
import struct
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

from tests.compilers.libraries import EmulatedLibrary

_PAGE, _GIB, _STACK = 4096, 2**30, 2**23
_REGISTERS = "rdi", "rsi", "rdx", "rcx", "r8", "r9"
_HLT, _WRITABLE, _HUGE = 0xF4, 0x3, 0x80
# Bits of CR4 and XCR0 that a system sets to allow SSE and AVX-512, and MXCSR as a program gets it.
_OS_SAVES_VECTORS, _AVX512_STATE, _ROUNDING_MODE, _MXCSR_FLAGS = 0x40600, 0xE7, 0x1F80, 0x3F
_CODE_SEGMENT, _DATA_SEGMENT = (0x8, 0xAF9B), (0x10, 0xCF93)

# The binding always makes a Tiger Lake, which lacks BF16. Loaded first, this takes that call.
_OTHER_MODEL = """
void *(*model)(void *);
void *_Z22create_tigerlake_cpuidP8BX_CPU_C(void *cpu) { return model(cpu); }
"""


def _import_as_sapphire_rapids():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", Path(folder, "model.so")]
        subprocess.run(command, input=_OTHER_MODEL, text=True, check=True)
        model = ctypes.c_void_p.in_dll(ctypes.CDLL(command[-1], ctypes.RTLD_GLOBAL), "model")
    import bochscpu.cpu
    import bochscpu.memory

    binding = ctypes.CDLL(bochscpu._bochscpu.__file__)
    model.value = _address_of(binding._Z28create_sapphire_rapids_cpuidP8BX_CPU_C)
    return bochscpu


def _address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _start_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class _Memory:
    """Page tables that give each GiB of addresses in use one of the processor's physical memory.

    Its first GiB holds the tables: the top one, and then the 256 beneath it.
    """

    def __init__(self):
        self._tables = mmap.mmap(-1, 257 * _PAGE)
        self._starts = [_start_of(self._tables)]
        struct.pack_into("256Q", self._tables, 0, *(n * _PAGE | _WRITABLE for n in range(1, 257)))

    def follow_this_process(self):
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, allowed = line.split()[:2]
            start, end = (int(each, 16) for each in addresses.split("-"))
            for gib in range(start // _GIB, -(-end // _GIB)) if allowed.startswith("r") else ():
                if gib * _GIB not in self._starts and end <= 2**47:
                    entry = len(self._starts) * _GIB | _WRITABLE | _HUGE
                    struct.pack_into("Q", self._tables, _PAGE + 8 * gib, entry)
                    self._starts.append(gib * _GIB)

    def address_of(self, physical):
        return self._starts[physical // _GIB] + physical % _GIB


class _Processor:
    def __init__(self):
        self._bochs = _import_as_sapphire_rapids()
        self._memory, self._stack = _Memory(), mmap.mmap(-1, _STACK)
        # A function returns to the stack's lowest byte.
        self._stack[0] = _HLT
        self._session, self._hook, self._faults = self._bochs.Session(), self._bochs.Hook(), []
        self._session.missing_page_handler = self._insert_page
        self._hook.hlt = lambda session, _: session.stop()
        self._hook.exception = self._note_fault
        # The binding complains of any object of its own that is left at the end.
        atexit.register(vars(self).clear)

    def _insert_page(self, physical):
        page = physical // _PAGE * _PAGE
        self._bochs.memory.page_insert(page, self._memory.address_of(page))

    def _note_fault(self, session, _, vector, code):
        self._faults.append(vector)
        session.stop()

    def _segment(self, selector, attributes, base=0):
        segment = self._bochs.Segment()
        segment.selector, segment.attr, segment.base = selector, attributes, base
        segment.present, segment.limit = True, 2**32 - 1
        return segment

    def _fresh_state(self):
        state = self._bochs.State()
        self._bochs.cpu.set_long_mode(state)
        state.cr4 |= _OS_SAVES_VECTORS
        state.xcr0, state.mxcsr, state.mxcsr_mask = _AVX512_STATE, _ROUNDING_MODE, 0xFFFF
        state.cs = self._segment(*_CODE_SEGMENT)
        state.ds = state.es = state.gs = state.ss = self._segment(*_DATA_SEGMENT)
        # The C library finds a thread's variables through FS.
        state.fs = self._segment(*_DATA_SEGMENT, base=threading.get_ident())
        return state

    def call(self, function, words):
        self._memory.follow_this_process()
        state, stack = self._fresh_state(), _start_of(self._stack)
        for register, word in zip(_REGISTERS, words, strict=False):
            setattr(state, register, word % 2**64)
        # Arguments past the registers begin at a multiple of 16, after the return address.
        pushed, top = [stack, *words[len(_REGISTERS) :]], _STACK - _PAGE - 8
        struct.pack_into(f"{len(pushed)}q", self._stack, top, *pushed)
        state.rip, state.rsp, self._faults = _address_of(function), stack + top, []
        self._session.cpu.state = state
        self._session.run([self._hook])
        assert not self._faults, f"the emulated kernel raised exception {self._faults[0]}"
        after = self._session.cpu.state
        assert after.mxcsr & ~_MXCSR_FLAGS == _ROUNDING_MODE, "the kernel left another mode"
        return ctypes.c_int64(after.rax).value


# Bochs has one processor for a process.
_processor = cache(_Processor)


def load(library):
    loaded = ctypes.CDLL(library)
    return EmulatedLibrary(lambda name, words: _processor().call(getattr(loaded, name), words))
