"""The kernels for Hopper, on TMA and wgmma."""
