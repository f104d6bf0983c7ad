"""`collect` on every block of a transformer, against its bare forward pass and scikit-learn.

scikit-learn gets what hooks gather on the host. Every contender ends with its variances solved.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

import sklearn.decomposition
import torch
from torch import nn

from gpupca.nn import collect

WIDTH, HEADS, LENGTH, COMPONENTS = 768, 12, 128, 16  # The blocks are the size of distilgpt2's.


class Encoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embedding = nn.Embedding(5000, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
            for _ in range(depth)
        )

    def forward(self, ids, attention_mask):
        states = self.embedding(ids)
        for block in self.blocks:
            states = block(states, src_key_padding_mask=attention_mask == 0)
        return states


def padded_batch(size, device):
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (size, 1), device=device)
    ids = torch.randint(5000, (size, LENGTH), device=device)
    return {"ids": ids, "attention_mask": torch.arange(LENGTH, device=device) < lengths}


def forward_only(model, batches, heads):
    for batch in batches:
        states = model(**batch)
    return states[0, 0, 0].item()  # This waits for the device.


def with_collect(model, batches, heads):
    fits = collect(model, "blocks.*", batches, heads=heads, n_components=COMPONENTS)
    return [fit.explained_variance_.cpu() for layer in fits.values() for fit in layer]


def with_scikit_learn(model, batches, heads):
    gathered = {block: [] for block in model.blocks}

    def gather(block, inputs, states):
        gathered[block].append(states[kept].float().cpu())

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(gather))
        for batch in batches:
            kept = batch["attention_mask"]
            model(**batch)
    parts = (part for rows in gathered.values() for part in torch.cat(rows).chunk(heads, 1))
    pca = sklearn.decomposition.PCA(COMPONENTS)
    return [torch.from_numpy(pca.fit(part.numpy()).explained_variance_) for part in parts]


CONTENDERS = {"forward": forward_only, "collect": with_collect, "scikit-learn": with_scikit_learn}


def time_collect(model, batches, heads, repeats, clock):
    """Return each contender's median seconds. They take turns, so a busy spell slows all alike."""
    times = {name: [] for name in CONTENDERS}
    for function in CONTENDERS.values():
        function(model, batches[:2], heads)
    for _ in range(repeats):
        for name, function in CONTENDERS.items():
            start = clock()
            function(model, batches, heads)
            times[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32"])
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="time one thread, on a busy host")
    args = parser.parse_args()
    if args.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(
        f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, {args.dtype}"
    )

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.mha.set_fastpath_enabled(False)  # Hooks rule it out, so no contender takes it.
    model = Encoder(args.depth).to(args.device, getattr(torch, args.dtype)).eval()
    batches = [padded_batch(args.batch_size, args.device) for _ in range(args.batches)]
    shape = f"{args.depth} blocks, {args.batches} x {args.batch_size} x {LENGTH} tokens"
    for heads in (1, HEADS):
        seconds = time_collect(model, batches, heads, args.repeats, clock)
        for name, each in seconds.items():
            ratio = each / seconds["forward"]
            print(f"{shape}  heads={heads:<3} {name:<13} {1e3 * each:8.0f} ms  {ratio:.2f}x")


if __name__ == "__main__":
    main()
