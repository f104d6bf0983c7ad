"""How many of its 64 dimensions does each attention head of distilgpt2 write to?

Needs the transformers package, and downloads the model on first use.
"""

from itertools import product

from transformers import AutoModel, AutoTokenizer

from gpupca.nn import collect

OPENINGS = [
    "Before the storm reached the coast,",
    "Although nobody had asked for it,",
    "On the third of May, 1987,",
    "If the accounts are to be believed,",
    "While the kettle boiled in the next room,",
    "After two years of costly delays,",
]
ENDINGS = [
    "the mayor closed both bridges and sent the buses home.",
    "a retired chemist found an error in the famous proof.",
    "she sold her violin to pay for a ticket to Lisbon.",
    "our server lost 40% of its files in under a minute.",
    "three foxes crossed the frozen lake in single file.",
    "the union agreed to a shorter week at the same pay.",
    "he planted beans, onions and a row of sunflowers.",
]

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModel.from_pretrained("distilbert/distilgpt2")
sentences = [" ".join(parts) for parts in product(OPENINGS, ENDINGS)]
batches = [tokenizer(sentences[i::3], padding=True, return_tensors="pt") for i in range(3)]

# The heads' results lie side by side in the input of the projection that mixes them. The first
# token can attend only to itself, so it is left out.
fits = collect(model, "h.*.attn.c_proj", batches, inputs=True, heads=model.config.n_head, skip=1)

print("Components that hold 90% of each head's variance, of 64:")
for name, heads in fits.items():
    counts = [int((head.explained_variance_ratio_.cumsum(0) < 0.9).sum()) + 1 for head in heads]
    print(name, *(f"{count:3}" for count in counts))
print(f"Each head was fitted to {heads[0].n_samples_seen_} tokens. More text raises the counts.")
