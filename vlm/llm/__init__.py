"""The one decoder that every family configures."""
