"""The endings of the files that are read and written."""

ARROW = (".arrow", ".feather", ".ipc", ".arrows")
JSON_LINES = (".jsonl", ".ndjson")
# These are the formats of the SIFT1M and Big ANN benchmarks, which are little-endian.
VECTOR_DTYPES = {".fvecs": "<f4", ".bvecs": "u1", ".fbin": "<f4", ".u8bin": "u1", ".i8bin": "i1"}
READ = (
    *(".npy", ".npz", ".safetensors", ".pt", ".pth", ".parquet", *ARROW),
    *(*JSON_LINES, ".csv", ".tsv", *VECTOR_DTYPES),
)

BARE_ARRAYS = (".npy", ".safetensors")
TYPED_TABLES = (".parquet", ".arrow", ".feather")
WRITTEN = (*BARE_ARRAYS, *TYPED_TABLES, ".csv", ".tsv")


def default_output(suffix: str) -> str:
    """Return the format in which to write the scores of a file, if none is asked for."""
    if suffix in WRITTEN:
        return suffix
    return ".arrow" if suffix in ARROW else ".parquet" if suffix in JSON_LINES else ".npy"
