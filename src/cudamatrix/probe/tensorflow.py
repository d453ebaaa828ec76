"""TensorFlow. Where it cannot open a CUDA library it computes on the CPU, and only logs a warning."""

from __future__ import annotations

import os
from typing import Any

from .arrays import compare_arrays, convolved_product, matrices
from .frameworks import same_cuda
from .imports import import_module
from .libraries import open_now
from .outcome import CheckFailed
from .spec import Spec


def check_build(spec: Spec) -> str:
    tf = import_module(spec, "tensorflow")
    if not tf.test.is_built_with_cuda():
        raise CheckFailed(f"TensorFlow {tf.__version__} was built without CUDA", "cpu-only-build")
    built = tf.sysconfig.get_build_info() if hasattr(tf.sysconfig, "get_build_info") else {}
    if "cuda_version" in built:
        same_cuda(spec, "TensorFlow", str(built["cuda_version"]))
    if spec.id and "cudnn_version" in built:
        open_now(f"libcudnn.so.{str(built['cudnn_version']).partition('.')[0]}")
    tf.config.set_visible_devices([], "GPU")
    return f"TensorFlow {tf.__version__} for CUDA {built.get('cuda_version', spec.cuda)}; {_compute(tf, 'CPU')}"


def check_compute(spec: Spec) -> str:
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # The GPU may be in use.
    tf = import_module(spec, "tensorflow")
    if not tf.config.list_physical_devices("GPU"):
        raise CheckFailed("TensorFlow sees no GPU, most often since it cannot open a CUDA library", "missing-library")
    return _compute(tf, "GPU")


def _compute(tf: Any, device: str) -> str:
    tf.config.set_soft_device_placement(False)
    with tf.device(f"/{device}:0"):
        product = tf.reshape(tf.matmul(*map(tf.constant, matrices())), (1, 37, 53, 1))
        result = tf.nn.conv2d(product, tf.ones((2, 1, 1, 1)), 1, "VALID")
    if f"{device}:0" not in result.device:
        raise CheckFailed(f"TensorFlow computed on {result.device}, not on the {device}")
    return compare_arrays(f"matmul and conv2d on the {device}", result.numpy(), convolved_product())
