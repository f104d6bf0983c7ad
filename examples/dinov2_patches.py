"""Colour photos by the principal components of their DINOv2 patches, in dinov2_patches.png.

Usage: python dinov2_patches.py [PHOTO ...]. Without photos it takes the two that scikit-learn
ships. Needs transformers, Pillow and the torch and plot extras, and downloads a 90 MB model.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from transformers import AutoModel

import gpupca

PATCH, DOWN, ACROSS = 14, 32, 48
IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained("facebook/dinov2-small").to(device)


def patches_of(photo):
    """One embedding a patch, in shape (DOWN, ACROSS, 384)."""
    pixels = (np.asarray(photo) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    batch = torch.tensor(pixels, dtype=torch.float32, device=device).permute(2, 0, 1)[None]
    with torch.no_grad():
        tokens = model(batch).last_hidden_state[0, 1:]  # the first token is no patch
    return tokens.reshape(DOWN, ACROSS, -1)


def foreground_of(first_scores):
    """The first component splits object from background, which is the side that the border has."""
    border = torch.cat([first_scores[[0, -1]].ravel(), first_scores[:, [0, -1]].ravel()])
    return first_scores * -border.mean().sign() > 0.5 * first_scores.std()


def colours_of(patches, foreground):
    """A second PCA, of the foreground alone, spends all three colours on the object's parts."""
    scores = gpupca.PCA(3, whiten=True).fit_transform(patches, sample_weight=foreground)
    return torch.sigmoid(1.5 * scores) * foreground[..., None]


photos = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in sys.argv[1:]]
photos = photos or [Image.fromarray(pixels) for pixels in load_sample_images().images]
figure, axes = plt.subplots(
    len(photos), 3, figsize=(12, 3 * len(photos)), squeeze=False, layout="constrained"
)
for row, photo in zip(axes, photos, strict=True):
    photo = ImageOps.fit(photo, (ACROSS * PATCH, DOWN * PATCH))
    patches = patches_of(photo)
    first = gpupca.PCA(1).fit_transform(patches)[..., 0]
    foreground = foreground_of(first)
    print(f"The foreground has {int(foreground.sum())} of {foreground.numel()} patches")
    panels = {
        "Photo": photo,
        "First component": first.cpu(),
        "Three components of the foreground": colours_of(patches, foreground).cpu(),
    }
    for ax, (title, image) in zip(row, panels.items(), strict=True):
        ax.imshow(image)
        ax.set(title=title, xticks=[], yticks=[])
figure.savefig("dinov2_patches.png")
