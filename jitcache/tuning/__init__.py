"""Autotuning: picks among a kernel's candidates on the GPU, and keeps the winner."""
