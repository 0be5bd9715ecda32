"""Finds a variant in the stores or has it compiled, and says what was used and what missed."""
