"""Quantization: of weights alone, or to int8 as a rewrite of a model's graph."""

from eagertrace.quantize.calibration import calibrate
from eagertrace.quantize.conversion import convert
from eagertrace.quantize.counter import step
from eagertrace.quantize.errors import Report, report
from eagertrace.quantize.prepared import Prepared, prepare
from eagertrace.quantize.weight_only import weights

__all__ = ["Prepared", "Report", "calibrate", "convert", "prepare", "report", "step", "weights"]
