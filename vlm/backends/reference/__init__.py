"""Every operation in plain torch, on any device."""
