"""Captioning jobs. Start with `job.py`."""
