"""Loads and launches cubins. This package alone talks to the CUDA driver."""
