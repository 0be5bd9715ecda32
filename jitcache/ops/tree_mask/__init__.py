"""Tree masks: from a speculation's drafts to the tiled bits that TensorRT-LLM's kernels read."""
