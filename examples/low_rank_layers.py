"""Compress distilgpt2's widest layers to rank 256, from their weights alone and from their inputs.

Needs the transformers package, and downloads the model on first use. The text is the language
reference that comes with Python.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpupca.nn import collect, functional, low_rank

RANK, LENGTH = 256, 128

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
pages = tokenizer([" ".join(text.split()[:200]) for text in topics.values()]).input_ids
ids = torch.tensor(
    [page[:LENGTH] for page in sorted(set(map(tuple, pages))) if len(page) >= LENGTH]
)
held_out, calibration = ids[::8], ids[torch.arange(len(ids)) % 8 > 0][:32]

# The first tokens stay in the fit, since the compressed layers must reproduce them too.
body = model.transformer
fits = collect(body, ["**.c_attn", "**.c_fc"], calibration.split(8), inputs=True)
layers = {name: body.get_submodule(name) for name in fits}


def perplexity():
    return float(model(held_out, labels=held_out).loss.exp())


original = perplexity()
for name, layer in layers.items():
    body.set_submodule(name, low_rank(layer, fits[name], RANK))
by_inputs = perplexity()
for name, layer in layers.items():
    U, S, Vh = functional.svd(layer.weight, RANK)
    layer.weight.copy_(U * S @ Vh)
    body.set_submodule(name, layer)
by_weights = perplexity()

print(f"Perplexity of the original model: {original:.1f}")
print(f"With low_rank, at rank {RANK}: {by_inputs:.1f}")
print(f"With an SVD of each weight instead: {by_weights:.1f}")
assert by_inputs < by_weights / 5
