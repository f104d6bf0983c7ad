"""Train a small network with a whitening layer under autocast, then save and reload it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from gpupca.nn import Whitening


def network():
    return nn.Sequential(
        nn.Linear(64, 64), Whitening(64, group_size=16), nn.ReLU(), nn.Linear(64, 10)
    ).to(device)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
pixels, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
pixels = pixels.float() / 16
train, test = torch.randperm(len(labels)).split([1500, len(labels) - 1500])

model = network()
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(15):
    for batch in train[torch.randperm(len(train))].split(100):
        with torch.autocast(device, dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(pixels[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

torch.save(model.state_dict(), "digits.pt")
reloaded = network()
reloaded.load_state_dict(torch.load("digits.pt"))

with torch.no_grad():
    outputs = model.eval()(pixels[test])
    assert torch.equal(reloaded.eval()(pixels[test]), outputs)
accuracy = (outputs.argmax(1) == labels[test]).float().mean()
print(f"Held-out accuracy {accuracy:.1%}; the reloaded network gives identical outputs.")
