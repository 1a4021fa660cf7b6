"""What `.ci/install-gfx942` installs."""

import importlib.util
import shutil
import sys
from pathlib import Path

import torch

from fp8dispatch.device import described
from fp8dispatch_backends.hip import Hip

ROCM = Path(sys.prefix) / "rocm"
OBJDUMP, READELF = "llvm-objdump-19", "llvm-readelf-19"
REQUIRED = "FP8DISPATCH_REQUIRE_GFX942"  # if this variable is set, the tests fail where they would skip


def obstacle():
    """Why the tests cannot run here, or None."""
    if torch.version.hip or torch.cuda.is_available():
        return "the simulated GPU needs a torch that is not built for ROCm, and CUDA_VISIBLE_DEVICES= set"
    present = {
        **{tool: shutil.which(tool) for tool in (OBJDUMP, READELF, "cc")},
        "hiprtc": (ROCM / "lib" / "libhiprtc.so").exists(),
        "hip-python": Hip().missing(described("gfx942")) is None,
        "PyYAML": importlib.util.find_spec("yaml"),
    }
    absent = [name for name, found in present.items() if not found]
    return f"needs {', '.join(absent)}: run .ci/install-gfx942 {sys.executable}" if absent else None
