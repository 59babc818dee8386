"""Triton kernels, FlashInfer and CUDA graphs, for Ampere and later cards."""
