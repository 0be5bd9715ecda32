"""Decode attention: one new token for each request."""
