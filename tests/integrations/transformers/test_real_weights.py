"""A trained model's greedy answers are those of its eager attention."""

import pytest
import torch
import transformers

from jitcache.ops import register_transformers
from support.transformers.models import eager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain to a child why the sky is blue, and why sunsets are red.",
    "Summarise this: " + "The river rose all night, and by dawn the town had moved uphill. " * 20,
]
NEW = 48


def make_prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    return dict(tokenizer.apply_chat_template(chats, return_dict=True, **options))


@torch.no_grad()
def compare_answers(model, prompts):
    """Return how many new tokens eager attention would choose too, given the same text.

    The others must be near ties: apart by no more than the 16-bit eager model's own errors.
    """
    text = model.generate(**prompts, do_sample=False, max_new_tokens=NEW, eos_token_id=None)
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, NEW), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    plain, exact = (
        eager(model, dtype)(text, mask, positions).logits[:, -NEW - 1 : -1].float()
        for dtype in (model.dtype, torch.float)
    )
    chosen = text[:, -NEW:, None]
    behind = exact.amax(-1) - exact.gather(-1, chosen)[..., 0]
    assert (behind <= 2 * (plain - exact).abs().amax(-1)).all()
    return int((plain.argmax(-1, keepdim=True) == chosen).sum())


@pytest.mark.gpu
def test_greedy_answers():
    register_transformers()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, attn_implementation="jitcache", dtype=torch.bfloat16
        )
    except OSError as error:
        pytest.skip(f"needs {MODEL} from the hub: {error}")
    prompts = {name: value.cuda() for name, value in make_prompts().items()}
    assert compare_answers(model.cuda(), prompts) >= 0.9 * NEW * len(QUESTIONS)
