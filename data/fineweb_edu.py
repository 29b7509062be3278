"""The 10-billion-token sample of FineWeb-Edu (Penedo et al. 2024, ODC-By): 28 GB of parquet.

https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu
"""

from pathlib import Path

import huggingface_hub

SHARD_NAMES = [f"sample/10BT/{index:03d}_00000.parquet" for index in range(14)]


def download_shard(download_directory: Path, name: str) -> Path:
    path = download_directory / name
    if not path.exists():
        huggingface_hub.snapshot_download(
            "HuggingFaceFW/fineweb-edu",
            repo_type="dataset",
            allow_patterns=[name],
            local_dir=download_directory,
        )
    # If the hub is unreachable, snapshot_download can return whatever is on disk without raising.
    if not path.exists():
        raise OSError(
            f"the download of fineweb_edu is incomplete: {path} is missing. Check the connection "
            "to the hub and run again to continue the download."
        )
    return path
