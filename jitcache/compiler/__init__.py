"""Source in, cubin out. Nothing here needs a GPU or its driver."""
