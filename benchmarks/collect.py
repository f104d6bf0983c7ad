"""`collect` on every block of a transformer, against its bare forward pass and scikit-learn.

scikit-learn gets what hooks gather on the host. Every contender ends with its variances solved.
Then `pool`, the inputs of all linear layers and `low_rank`, each against the plain float32 torch
that it replaces. Last, the peak memory under one `max_bytes`, at 1 and 10 times the layers.
"""

import argparse
import statistics
import time
import tracemalloc
from contextlib import ExitStack
from functools import partial

import sklearn.decomposition
import torch
from torch import nn

from gpupca.nn import collect, low_rank

WIDTH, HEADS, LENGTH, COMPONENTS = 768, 12, 128, 16  # The blocks are the size of distilgpt2's.
SMALL_WIDTH, RANK = 256, 64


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


def pooled_by_collect(model, batches):
    fits = collect(model, "blocks.*", batches, pool="mean", n_components=COMPONENTS)
    return [fit.explained_variance_.cpu() for fit in fits.values()]


def pooled_by_torch(model, batches):
    gathered = {block: [] for block in model.blocks}

    def gather(block, inputs, states):
        gathered[block].append((states.float() * kept).sum(1) / kept.sum(1))

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(gather))
        for batch in batches:
            kept = batch["attention_mask"][..., None]
            model(**batch)
    pooled = map(torch.cat, gathered.values())
    return [torch.linalg.svd(x - x.mean(0), full_matrices=False).S.cpu() for x in pooled]


class Block(nn.Module):
    """The linear layers of a Llama block: three read one tensor, and two another."""

    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.down = nn.Linear(3 * width, width)

    def forward(self, x):
        x = x + self.o(nn.functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x)))
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def compress_by_collect(model, batches):
    fits = collect(model, nn.Linear, batches, inputs=True)
    small = [low_rank(model.get_submodule(name), fit, RANK) for name, fit in fits.items()]
    return small[-1][0].weight[0, 0].item()


def moments_by_torch(model, batches):
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    moments = {x: x.weight.new_zeros([x.in_features] * 2, dtype=torch.float32) for x in layers}

    def add(layer, inputs):
        rows = inputs[0].flatten(0, -2).float()
        moments[layer].addmm_(rows.T, rows)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(add))
        for batch in batches:
            model(batch)
    moments[layers[-1]][0, 0].item()
    return moments


def compress_by_torch(model, batches):
    for layer, moment in moments_by_torch(model, batches).items():
        (values, vectors), weight = torch.linalg.eigh(moment), layer.weight.float().T
        outputs = (vectors * values.clamp(min=0).sqrt()).T @ weight
        first = weight @ torch.linalg.svd(outputs, full_matrices=False).Vh[:RANK].T
    return first[0, 0].item()


class Watched(list):
    """Batches that note the peak memory of each run over them, beside earlier runs' fits."""

    def __iter__(self):
        if self[0].is_cuda:  # Finished fits leave a GPU, so its peak is taken whole.
            self.peaks.append(0)
            yield from super().__iter__()
            return
        tracemalloc.reset_peak()  # It sees NumPy's memory, which holds the state on a CPU.
        finished = tracemalloc.get_traced_memory()[0]
        yield from super().__iter__()
        self.peaks.append(tracemalloc.get_traced_memory()[1] - finished)


def report_memory(model, batches, max_bytes):
    batches, is_cuda = Watched(batches), batches[0].is_cuda
    batches.peaks = []
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
        model(batches[0])
        forward = torch.cuda.max_memory_allocated()
    tracemalloc.start()
    fits = collect(model, nn.Linear, batches, inputs=True, max_bytes=max_bytes)
    tracemalloc.stop()
    peak = torch.cuda.max_memory_allocated() - forward if is_cuda else max(batches.peaks)
    print(
        f"{len(fits):>3} layers, max_bytes={max_bytes / 1e6:.0f} MB: {len(batches.peaks)} runs, "
        f"peak {peak / 1e6:.0f} MB, {peak / max_bytes:.2f} of the budget"
    )


def report(title, contenders, model, batches, *others, repeats, clock):
    """Print each median time over the first. They take turns, so a busy spell slows all alike."""
    times = {name: [] for name in contenders}
    for function in contenders.values():
        function(model, batches[:2], *others)
    for _ in range(repeats):
        for name, function in contenders.items():
            start = clock()
            function(model, batches, *others)
            times[name].append(clock() - start)
    medians = list(map(statistics.median, times.values()))
    for name, each in zip(times, medians, strict=True):
        print(f"{title:<48} {name:<13} {1e3 * each:8.0f} ms  {each / medians[0]:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32"])
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-bytes", type=float, help="by default 1e8 on a CPU, 4e8 on a GPU")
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
    timed = partial(report, repeats=args.repeats, clock=clock)
    for heads in (1, HEADS):
        timed(f"{shape}, heads={heads}", CONTENDERS, model, batches, heads)
    timed("pool='mean'", {"torch": pooled_by_torch, "collect": pooled_by_collect}, model, batches)

    like = model.embedding.weight
    deep = nn.Sequential(*(Block(SMALL_WIDTH) for _ in range(10 * args.depth))).to(like)
    model = deep[: args.depth]
    batches = [torch.randn(args.batch_size, LENGTH, SMALL_WIDTH).to(like) for _ in batches]
    moments = {
        "torch": moments_by_torch,
        "collect": lambda m, x: collect(m, nn.Linear, x, inputs=True),
    }
    timed("moments of every linear layer's inputs", moments, model, batches)
    compress = {"torch": compress_by_torch, "low_rank": compress_by_collect}
    timed(f"the same, then every layer at rank {RANK}", compress, model, batches)
    # A GPU buffers more rows, so that one of these layers alone takes up to 180 MB there.
    max_bytes = args.max_bytes or (1e8 if like.is_cpu else 4e8)
    for each in (model, deep):
        report_memory(each, batches, max_bytes)


if __name__ == "__main__":
    main()
