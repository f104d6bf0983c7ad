"""Find a direction of sentiment in distilgpt2 from contrast pairs, and steer the model along it.

Needs the transformers package, and downloads the model on first use.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpupca import PCA

PAIRS = [
    ("The soup at that cafe was", "delicious", "disgusting"),
    ("Our week by the sea was", "wonderful", "miserable"),
    ("I thought her second novel was", "brilliant", "terrible"),
    ("The staff at the hotel were", "friendly", "rude"),
    ("The view from our window was", "beautiful", "ugly"),
    ("His talk this morning was", "excellent", "awful"),
    ("After the exam I felt", "happy", "sad"),
    ("The sound in the new hall is", "great", "horrible"),
    ("Their service has always been", "superb", "dreadful"),
    ("The ending of the play was", "perfect", "pathetic"),
]
PROMPT, LAYER = "We tried the new bakery, and I must say it was", 3

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def last_state(text):
    output = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
    return output.hidden_states[LAYER + 1][0, -1]


differences = torch.stack(
    [last_state(f"{start} {good}") - last_state(f"{start} {bad}") for start, good, bad in PAIRS]
)

# What the pairs have in common is their mean difference, which is just what centring subtracts.
common = differences.mean(0)
direction = PCA(1, center=False).fit(differences).components_[0]
centred = PCA(1).fit(differences).components_[0]
for name, vector in [("Uncentred", direction), ("Centred", centred)]:
    cosine = torch.cosine_similarity(vector, common, dim=0).abs()
    print(f"{name}: the first component has a cosine of {cosine:.2f} with the mean difference.")

# The step has the sign and size of a typical pair's difference.
step = direction * (direction @ common)
good, bad = tokenizer.encode(" good bad")
odds = []
for strength in (-1, 0, 1):
    block = model.transformer.h[LAYER]
    with block.register_forward_hook(lambda _, __, states, by=strength * step: states + by):
        logits = model(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1]
    odds.append(float((logits[good] - logits[bad]).exp()))
    words = [tokenizer.decode(token).strip() for token in logits.topk(6).indices]
    print(f"Steered by {strength:+}: 'good' to 'bad' is {odds[-1]:.2f} to 1. Next words: {words}")
assert odds[0] < odds[1] < odds[2]
