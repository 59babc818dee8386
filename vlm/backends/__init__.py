"""What runs on a device. `reference` is plain torch, and is the oracle of `cuda`."""
