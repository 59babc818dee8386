"""The front: validates requests, talks to the worker, and turns tokens into replies."""
