"""Triton kernels, each beside the function that launches it. All compute in float32."""
