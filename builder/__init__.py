"""From a checkpoint to an engine folder. Only a child process imports torch, ONNX and TensorRT."""

from llmctl.builder.assemble import build_engine, build_key, rebuild_engine
from llmctl.builder.targets import check_targets, plans_could_run

__all__ = ["build_engine", "build_key", "check_targets", "plans_could_run", "rebuild_engine"]
