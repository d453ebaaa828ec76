"""The spec of a machine without an image.json: what this Python has installed."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

from .onnxruntime import PROVIDER_FILE
from .spec import Spec

# A module that only the CUDA build of each framework has.
_MODULES = {
    "cupy": "cupy",
    "cvcuda": "cvcuda",
    "paddle": "paddle",
    "jax": "jax_plugins",
    "tensorrt": "tensorrt",
    "bitsandbytes": "bitsandbytes",
    "xformers": "xformers",
    "flash-attn": "flash_attn_2_cuda",
}


def spec_of_host() -> Spec:
    frameworks = [name for name, module in _MODULES.items() if importlib.util.find_spec(module)]
    if _file("onnxruntime", PROVIDER_FILE):
        frameworks.append("onnxruntime")
    if _find("tensorflow", "python/platform/build_info.py", r"'is_cuda_build', (True)"):
        frameworks.append("tensorflow")
    return Spec(
        torch=_find("torch", "version.py", r"__version__ = '(.*?)'"),
        frameworks=frameworks,
        triton=_find("triton", "__init__.py", r"__version__ = ['\"](.*?)['\"]"),
        jit=True,
        torch_compile=_file("torch", "_inductor") is not None,
        lowest_sm={"triton": 70, "flash-attn": 80},
    )


def _file(package: str, name: str) -> Path | None:
    found = importlib.util.find_spec(package)
    path = Path(found.origin).parent / name if found and found.origin else None
    return path if path and path.exists() else None


def _find(package: str, name: str, pattern: str) -> str | None:
    path = _file(package, name)
    match = re.search(pattern, path.read_text(encoding="utf-8")) if path else None
    return match.group(1) if match else None
