"""Decode attention, and the generation step around it."""
