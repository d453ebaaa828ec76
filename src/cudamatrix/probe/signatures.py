"""The C functions that the probe calls. tests/integration/probe/test_signatures.py holds them against the headers.

p: a pointer or handle. i: an int or enum. u: an unsigned int. q: 64 bits, unsigned. l: 64 bits, signed.
Each returns an int that is 0 for success.
"""

from __future__ import annotations

_ALL = {
    "cuda": {
        "cuInit": "u",
        "cuGetErrorString": "ip",
        "cuDeviceGetCount": "p",
        "cuDeviceGet": "pi",
        "cuDeviceGetName": "pii",
        "cuDeviceGetAttribute": "pii",
        "cuDevicePrimaryCtxRetain": "pi",
        "cuCtxSetCurrent": "p",
        "cuCtxSynchronize": "",
        "cuMemAlloc_v2": "pq",
        "cuMemcpyHtoD_v2": "qpq",
        "cuMemcpyDtoH_v2": "pqq",
        "cuModuleLoadData": "pp",
        "cuModuleGetFunction": "ppp",
        "cuLaunchKernel": "puuuuuuuppp",
    },
    "nvrtc": {
        "nvrtcVersion": "pp",
        "nvrtcCreateProgram": "pppipp",
        "nvrtcCompileProgram": "pip",
        "nvrtcGetProgramLogSize": "pp",
        "nvrtcGetProgramLog": "pp",
        "nvrtcGetPTXSize": "pp",
        "nvrtcGetPTX": "pp",
        "nvrtcGetCUBINSize": "pp",
        "nvrtcGetCUBIN": "pp",
    },
    "cublas": {
        "cublasCreate_v2": "p",
        "cublasSgemm_v2": "piiiiippipippi",
    },
    "cublasLt": {
        "cublasLtCreate": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatrixLayoutCreate": "piqql",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "ppppppppppppppqp",
    },
}

# CUDA 10 has no compute type apart from the data type.
_BY_MAJOR = {10: {"cublasLtMatmulDescCreate": "pi"}}


def signatures(library: str, major: int) -> dict[str, str]:
    special = _BY_MAJOR.get(major, {})
    return {name: special.get(name, arguments) for name, arguments in _ALL[library].items()}
