"""A fast, readable server for vision-language models."""
