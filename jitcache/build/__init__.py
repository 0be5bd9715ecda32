"""The build step: manifests, and compiling all that they list."""
