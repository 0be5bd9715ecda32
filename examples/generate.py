"""A transformers model generates from a bundle, in a process that may not compile.

jitcache prebuild --model examples/llama.json --bundle llama.bundle
JITCACHE_BUNDLE=llama.bundle JITCACHE_FROZEN=1 python examples/generate.py examples/llama.json

The config has the sizes of Llama-3-8B, and the weights are random. `from_pretrained` takes the same
`attn_implementation`.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import jitcache
from jitcache.ops import register_transformers

if len(sys.argv) != 2:
    sys.exit(__doc__)
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU, and this example needs a Hopper one")

register_transformers()
config = AutoConfig.from_pretrained(sys.argv[1], local_files_only=True)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, attn_implementation="jitcache").eval()

prompts = torch.randint(config.vocab_size, (2, 500), device="cuda")
mask = torch.ones_like(prompts)
mask[1, :200] = 0  # the second prompt is shorter, and padded on the left

tokens = model.generate(prompts, attention_mask=mask, max_new_tokens=8, pad_token_id=0)

stats = jitcache.stats()
print("New tokens:", tokens[:, 500:].tolist())
print(f"Kernels: {stats.hits['bundle']} from the bundle, {stats.compiles} compiled")
