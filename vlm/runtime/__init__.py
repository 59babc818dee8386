"""The worker process, which alone owns the scheduler and the device."""
