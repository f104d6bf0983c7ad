"""Triton kernels that make the passes on the 16-bit tensor cores of NVIDIA GPUs."""
