"""PIDNet from a checkpoint to a fast, proven engine."""

from pidnet_deploy.compression import compress
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.export import export_onnx
from pidnet_deploy.export.engines import build_cpu_engine, build_engine
from pidnet_deploy.models import load_model, save_model
from pidnet_deploy.runtime.result import Result
from pidnet_deploy.runtime.segmenter import Segmenter
from pidnet_deploy.training import train

__all__ = [
    "CheckError",
    "PidnetError",
    "Result",
    "Segmenter",
    "build_cpu_engine",
    "build_engine",
    "compress",
    "export_onnx",
    "load_model",
    "save_model",
    "train",
]
