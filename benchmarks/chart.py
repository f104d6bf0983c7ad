"""Time against error, a panel for each shape."""

from matplotlib.figure import Figure

CONTRACT = 1e-4


def draw(tables, path):
    figure = Figure(figsize=(3 * len(tables), 3.9), layout="constrained")
    axes = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for ax, rows in zip(axes, tables, strict=True):
        for row, marker in zip(rows, "o*s^Dv", strict=True):
            size = 220 if row.name == "gpupca" else 45
            ax.scatter(row.seconds, max(row.error, 1e-9), size, marker=marker, label=row.name)
        ax.axhline(CONTRACT, color="grey", linestyle="--", linewidth=1, label="gpupca's contract")
        ax.set(title=rows[0].work, xscale="log", yscale="log", xlabel="seconds")
        ax.title.set_fontsize(10)
        ax.tick_params(axis="x", which="minor", labelbottom=False)
        ax.set_xlim(min(r.seconds for r in rows) / 3, max(r.seconds for r in rows) * 3)
    axes[0].set_ylabel("worst relative error of a variance")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(path, dpi=100)
