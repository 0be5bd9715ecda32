"""Experts as checkpoints have them: what a config says of them, and their weights' packings."""
