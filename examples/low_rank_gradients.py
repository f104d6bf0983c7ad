"""Fine-tune a block of distilgpt2 with Adam's state held in the gradients' top singular subspace.

This is the idea of GaLore (Zhao et al. 2024). Needs the transformers package, and downloads the
model on first use.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpupca.nn import functional

TEXT = "The ferry to Skarvik leaves at dawn, and carries only bicycles, cheese and the post."
RANK, ROUNDS, STEPS = 8, 2, 4

tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT, return_tensors="pt").input_ids
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
mlp = model.transformer.h[-1].mlp
weights = [mlp.c_fc.weight.requires_grad_(), mlp.c_proj.weight.requires_grad_()]


def loss_and_gradients():
    loss = model(tokens, labels=tokens).loss
    return loss.item(), torch.autograd.grad(loss, weights)


first_loss, grads = loss_and_gradients()
for _ in range(ROUNDS):
    # The subspace drifts, so each round finds it again and starts a new optimiser in it.
    bases = [functional.svd(grad, RANK).Vh for grad in grads]
    steps = [torch.zeros(len(weight), RANK) for weight in weights]
    optimiser = torch.optim.Adam(steps, lr=2e-2)
    kept = (grads[0] @ bases[0].T).square().sum() / grads[0].square().sum()
    for _ in range(STEPS):
        for step, grad, basis in zip(steps, grads, bases, strict=True):
            step.zero_().grad = grad @ basis.T
        optimiser.step()
        with torch.no_grad():
            for weight, step, basis in zip(weights, steps, bases, strict=True):
                weight += step @ basis
        loss, grads = loss_and_gradients()
    print(f"Rank {RANK} held {kept:.0%} of the first gradient's squares. The loss is {loss:.2f}.")

share = sum(step.numel() for step in steps) / sum(weight.numel() for weight in weights)
print(f"The loss fell from {first_loss:.2f} to {loss:.2f}, with {share:.1%} of Adam's usual state.")
assert loss < first_loss / 2
