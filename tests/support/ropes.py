"""RoPE scalings as Hugging Face configs give them, for 64 channels and 1,024 positions."""

ORIGINAL = {"original_max_position_embeddings": 256}
FACTORS = {
    "short_factor": [1 + pair / 50 for pair in range(32)],
    "long_factor": [1.0 + pair for pair in range(32)],
}

SCALINGS = {
    "default": {"rope_type": "default", "rope_theta": 5e5},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    "longrope": {"rope_type": "longrope", **FACTORS, **ORIGINAL},
}
