"""The process that runs NVRTC, or nvJitLink, once.

NVRTC can hang, crash or exit, so it never runs in the caller's process. The worker imports this
package by itself, and this package only the standard library, so it starts in a few milliseconds.
"""
