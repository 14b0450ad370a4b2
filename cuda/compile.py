"""Compiles the kernels to the PTX that the binary carries; with --check, only compares.

It needs no GPU and no toolkit, only the compiler in requirements.txt.
"""

import ctypes
import gzip
import sys
from importlib.metadata import files
from pathlib import Path

KERNELS = Path(__file__).resolve().parent / "kernels"
PTX = KERNELS / "all.ptx.gz"
OPTIONS = [
    "--gpu-architecture=compute_80",
    "--std=c++17",
    "--device-as-default-execution-space",
    f"--include-path={KERNELS}",
    # These four keep every operation rounded as on the processor.
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
]


def compile_kernels() -> bytes:
    libraries = files("nvidia-cuda-nvrtc-cu12") or []
    path = next(file.locate() for file in libraries if file.name == "libnvrtc.so.12")
    nvrtc, program = ctypes.CDLL(str(path)), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    source = (KERNELS / "all.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"all.cu", 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    status = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    if (complaints := fetch("ProgramLog").decode()) or status:
        sys.exit(f"error: the compiler ended with status {status}\n{complaints}")
    return fetch("PTX")


def main() -> None:
    ptx = compile_kernels()
    if sys.argv[1:] != ["--check"]:
        PTX.write_bytes(gzip.compress(ptx, mtime=0))
    elif gzip.decompress(PTX.read_bytes()) != ptx:
        sys.exit(f"error: {PTX.name} is not what the kernels compile to; run {sys.argv[0]}")


if __name__ == "__main__":
    main()
