"""Attention: prefill, decode, and what goes around them."""
