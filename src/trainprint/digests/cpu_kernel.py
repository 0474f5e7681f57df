"""The fast CPU digest: cpu_kernel.ll, compiled in memory for this processor. It needs no compiler and no cache."""

import ctypes
import os
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch

from trainprint.digests import value as digest_value
from trainprint.digests.value import BLOCK_WORDS, DIGEST_BYTES, word_key

_CHUNK_BYTES = 1 << 17
_THREADED_BYTES = 1 << 18
# One cache line a step. AVX2 takes it as two vectors, which is faster than a loop over one.
_LANES = 8
_PREFETCH_BYTES = 6144  # Measured on Zen 4 and Zen 5, fetching into the second-level cache.
_BAND_ROWS = 64
_METH_FASTCALL = 0x80
_FORKED_WITHOUT_EXEC = 0x40


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class CpuKernel:
    """Digests memory by address, so it must only be given the addresses of live, plain, contiguous tensors."""

    def __init__(self, processor: str | None = None) -> None:
        """Compile the kernel for this CPU, or for the one that LLVM calls `processor`."""
        self._processor, self._engine = processor, _compile(_digest_source(), processor)
        self._job_address = self._engine.get_function_address("digest_job")
        self._run_job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._job_address)
        self._run_on_team = _find_torch_team()
        self._team_process = os.getpid()
        # A real built-in function costs a tenth of a call through ctypes, which would outweigh a small digest.
        self._definition = _MethodDefinition(b"digest", self._engine.get_function_address("digest_one"), _METH_FASTCALL)
        new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self.digest_span: Callable[[int, int], bytes] = new_function(("PyCFunction_NewEx", ctypes.pythonapi))(
            ctypes.addressof(self._definition), self, None
        )

    def digest_spans(self, spans: Sequence[int]) -> bytes:
        """Digest many tensors on torch's threads. `spans` is flat: address, size, address, size and so on."""
        count = len(spans) // 2
        job = array("Q", [0, count, *spans])
        job.frombytes(bytes(count * DIGEST_BYTES))
        address = job.buffer_info()[0]
        threads = torch.get_num_threads() if sum(spans[1::2]) >= _THREADED_BYTES else 1
        if threads > 1 and self._run_on_team and os.getpid() == self._team_process:
            self._run_on_team(self._job_address, address, threads, 0)
        else:
            self._run_job(address)
        return job[2 + 2 * count :].tobytes()

    def digest_transposed(self, address: int, rows: int, columns: int) -> bytes:
        """Digest a matrix of words that lies column after column, a band of rows at a time, with no copy of it all.

        `rows` must be a multiple of 16, and `columns` at least 16.
        """
        copy_rows, digest_range = self._band_functions
        band, shares = np.empty((_BAND_ROWS, columns), np.uint32), np.empty((-(-rows // _BAND_ROWS), 4), np.uint64)
        buffer, share = band.ctypes.data, shares.ctypes.data
        for first in range(0, rows, _BAND_ROWS):
            count, start = min(_BAND_ROWS, rows - first), 4 * first * columns
            copy_rows(address + 4 * first, count, columns, rows, buffer)
            digest_range(buffer - start, start, start + 4 * count * columns, share + first // _BAND_ROWS * DIGEST_BYTES)
        return np.append(shares[:, :3].sum(axis=0), np.bitwise_xor.reduce(shares[:, 3])).tobytes()

    @cached_property
    def _band_functions(self) -> tuple[Callable[..., None], Callable[..., None]]:
        interleaving = ", ".join(f"i32 {place // 2 + place % 2 * 128}" for place in range(256))
        source = _template("cpu_transpose.ll").substitute(interleaving=interleaving)
        self._band_engine = _compile(source, self._processor)
        return (
            ctypes.CFUNCTYPE(None, *5 * [ctypes.c_int64])(self._band_engine.get_function_address("copy_rows")),
            ctypes.CFUNCTYPE(None, *4 * [ctypes.c_int64])(self._engine.get_function_address("digest_range")),
        )


def _compile(source: str, processor: str | None) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in ("PyLong_AsVoidPtr", "PyLong_AsLongLong", "PyBytes_FromStringAndSize"):
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    features = "" if processor else llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=processor or llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _digest_source() -> str:
    return _template("cpu_kernel.ll").substitute(
        V=f"<{_LANES} x i64>",
        lanes=_LANES,
        vector_bytes=8 * _LANES,
        lane_numbers=", ".join(f"i64 {lane}" for lane in range(_LANES)),
        even_keys=", ".join(f"i64 {word_key(place)}" for place in range(0, BLOCK_WORDS, 2)),
        odd_keys=", ".join(f"i64 {word_key(place)}" for place in range(1, BLOCK_WORDS, 2)),
        splitmix_step=digest_value.SPLITMIX_STEP - (1 << 64),
        splitmix_first=digest_value.SPLITMIX_FIRST - (1 << 64),
        splitmix_second=digest_value.SPLITMIX_SECOND - (1 << 64),
        chunk_bytes=_CHUNK_BYTES,
        prefetch_bytes=_PREFETCH_BYTES,
    )


def _find_torch_team() -> Callable[[int, int, int, int], None] | None:
    """Find the function that starts torch's OpenMP threads. Return None if the digest must stay on one thread.

    Those threads spin for a while after each operator, so threads of our own would compete with them for the cores.
    Running on them, with torch's own thread count, costs no more than another operator. They do not survive a fork.
    """
    try:
        process_flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    start.restype = None
    return None if process_flags & _FORKED_WITHOUT_EXEC else start
