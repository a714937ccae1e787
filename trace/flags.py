"""The flags by which libraries ask whether they are being captured. All threads share them."""

from eagertrace.ops.private import torch_modes
from eagertrace.ops.settings import SharedSetting

EXPORTING = SharedSetting(*torch_modes.compiler_flag("exporting"))
COMPILING = SharedSetting(*torch_modes.compiler_flag("compiling"))
