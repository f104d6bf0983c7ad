"""Leave out repeated files and stray scores, so that every row counts once."""

from pathlib import Path

from gpupca.io.record import Entry, Records, Source, content_digest, file_identity
from gpupca.io.score_schema import stored_fingerprint
from gpupca.io.shard import listing


def counted_once(
    files: list[Path], folders: dict[Path, list[Path]]
) -> tuple[list[Path], list[str]]:
    """Leave out repeats of a file, and scores of the other files. Return the rest, and notes.

    `folders` gives the files that were found by listing each folder.
    """
    first: dict[object, Path] = {}
    repeats = []
    for path in files:
        if (identity := file_identity(path)) in first:
            repeats.append(str(path))
        first.setdefault(identity, path)
    records = Records()
    entries = {path: entry for path in first.values() if (entry := records.entry(path))}
    are_scores = _scores_of_others(list(first.values()), entries)
    kept = dict.fromkeys(path for path in first.values() if path not in are_scores)
    scores = [str(path) for path in entries if path in are_scores]
    for folder, inside in folders.items():
        _refuse_doubt(folder, [path for path in inside if path in kept], entries)
    left_out = {"already read by another path": repeats, "scores of the inputs": scores}
    notes = [f"not read, as {why}: {listing(names)}" for why, names in left_out.items() if names]
    return list(kept), notes


def _scores_of_others(files: list[Path], entries: dict[Path, Entry]) -> set[Path]:
    if not entries:
        return set()
    digests = {str(path.resolve()): entry.digest for path, entry in entries.items()}
    digests |= {str(path.resolve()): content_digest(path) for path in files if path not in entries}
    contents = set(digests.values())
    # A file of no rows can equal its own scores, which does not make it their source.
    return {
        path
        for path, entry in entries.items()
        if any(
            source in digests or (digest in contents and digest != entry.digest)
            for source, digest, _ in entry.sources
        )
    }


def _refuse_doubt(folder: Path, files: list[Path], entries: dict[Path, Entry]) -> None:
    """Refuse a folder with the same rows' scores twice, scores among data, or several models."""
    recorded = {path: entries[path] for path in files if path in entries}
    holders: dict[Source, Path] = {}
    for path, entry in recorded.items():
        for source in entry.sources:
            if (other := holders.setdefault(source, path)) != path:
                raise ValueError(
                    f"{other} and {path} both hold scores of {source.path}, whose rows would count "
                    "twice. Name the files to read, or move the others."
                )
    models = {p: recorded[p].model if p in recorded else stored_fingerprint(p) for p in files}
    scores = [str(path.relative_to(folder)) for path, model in models.items() if model]
    if 0 < len(scores) < len(files):
        raise ValueError(
            f"{folder} holds the scores {listing(scores)} beside other data. Name the files to "
            "read, or move the scores."
        )
    # A refit joins a set of shards only if it gives the same scores, so they count as one model.
    home = next((entry.home(path) for path, entry in recorded.items() if entry.is_shard), None)
    alike = {entry.model for path, entry in recorded.items() if entry.home(path) == home}
    if len(set(models.values()) - alike) + bool(alike) > 1:
        raise ValueError(
            f"{folder} holds the scores {listing(scores)}, which different models wrote. Name "
            "the files to read, or transform all the inputs with one model."
        )
