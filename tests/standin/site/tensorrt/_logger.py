"""TensorRT tells its errors to a logger, and returns None or False."""

import ctypes
import enum
import sys

__all__ = ["ILogger", "Logger", "get_plugin_registry", "init_libnvinfer_plugins"]


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity


class Logger(ILogger):
    def __init__(self, min_severity=ILogger.WARNING):
        self.min_severity = min_severity

    def log(self, severity, msg):
        if severity <= self.min_severity:
            print(f"[TRT] [{severity.name[0]}] {msg}", file=sys.stderr)


def init_libnvinfer_plugins(logger, namespace):
    return True


REGISTERED = []


class IPluginRegistry:
    def load_library(self, plugin_path):
        """A handle, or None for a library that is loaded already or makes no plugins."""
        if plugin_path in REGISTERED or not hasattr(ctypes.CDLL(plugin_path), "getCreators"):
            return None
        REGISTERED.append(plugin_path)
        return object()


def get_plugin_registry():
    return IPluginRegistry()


class Refusal(Exception):
    """Inside the stand-in only. It reaches the caller as an error in the log."""

    def __init__(self, error, warning=""):
        super().__init__(error)
        self.warning = warning


_CUDA_ERRORS = []


def check_cuda(errors=()):
    """The first error kills the process's context, and every later call repeats it."""
    _CUDA_ERRORS.extend(errors)
    if _CUDA_ERRORS:
        raise Refusal(_CUDA_ERRORS[0])


def refuse(logger, reason, result=None):
    if warning := getattr(reason, "warning", ""):
        logger.log(ILogger.WARNING, warning)
    logger.log(ILogger.ERROR, str(reason))
    return result
