"""Fit every layer of distilgpt2 in one pass, then remove a direction in a forward hook.

Needs the transformers package, and downloads the model on first use.
"""

import torch
from transformers import AutoModel, AutoTokenizer

from gpupca.nn import collect

SENTENCES = [
    "The ferry leaves at dawn, and the harbour is quiet until it returns.",
    "She measured the flour twice before adding the eggs.",
    "Prices rose again in March, though wages did not follow.",
    "A sorted list can be searched in logarithmic time.",
    "Nobody expected the goalkeeper to score in the last minute of the match.",
    "Glaciers carve valleys over many thousands of years.",
    "Could you send me the report before Friday?",
    "The orchestra tuned while the audience found their seats.",
    "Heavy rain is forecast for the north, with clear skies further south.",
    "He read the letter, folded it, and said nothing at all.",
    "Most cells in the body carry two copies of each gene.",
    "The court will hear the appeal early next year.",
]
LAYER = "h.2"

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModel.from_pretrained("distilbert/distilgpt2")
batches = [tokenizer(SENTENCES[i : i + 6], padding=True, return_tensors="pt") for i in (0, 6)]

# The first token's state is so large that it takes the first component for itself.
with_first = collect(model, "h.*", batches, n_components=4)
fits = collect(model, "h.*", batches, skip=1, n_components=4)
print("Share of the variance in the first component, with and without the first token:")
for name in fits:
    shares = (fit[name].explained_variance_ratio_[0] for fit in (with_first, fits))
    print(name, *(f"{share:6.1%}" for share in shares))

pca, block = fits[LAYER], model.get_submodule(LAYER)
with block.register_forward_hook(lambda module, inputs, states: pca.remove(states, [0])):
    edited = collect(model, LAYER, batches, skip=1, n_components=3)[LAYER]
print(f"Variances in {LAYER}:", pca.explained_variance_.numpy().round(1))
print("With the first direction removed:", edited.explained_variance_.numpy().round(1))
torch.testing.assert_close(
    edited.explained_variance_, pca.explained_variance_[1:], rtol=1e-3, atol=0
)
