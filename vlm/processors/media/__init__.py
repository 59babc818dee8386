"""Files as people save them, opened as a person sees them. Nothing here knows of a model."""
