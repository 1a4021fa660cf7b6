"""The gfx942 kernels, run without the GPU: docs/amd.md describes the chain."""
