"""Prefill attention, with its mask packer and its block quantiser."""
