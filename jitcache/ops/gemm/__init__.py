"""Grouped GEMM for mixture-of-experts layers, with its quantisers."""
