"""Bytes to media items, and messages to a prompt. Host only: nothing here imports torch."""
