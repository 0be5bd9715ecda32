"""Lets other libraries run their models on the operators."""
