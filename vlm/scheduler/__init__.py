"""Decides what each step computes. It holds no tensors."""
