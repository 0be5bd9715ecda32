"""Where cubins are kept. Nothing here needs a compiler, a GPU or its driver."""
