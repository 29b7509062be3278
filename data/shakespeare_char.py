"""Andrej Karpathy's tiny Shakespeare (1 MB, from char-rnn), split as nanoGPT splits it."""

from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from nanogqa.utils.files import atomic_write

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"


def files(download_directory: Path, url: str = URL) -> tuple[list[Path], list[Path]]:
    path = download_directory / "input.txt"
    if not path.exists():
        try:
            with urlopen(url, timeout=20) as response:
                content = response.read()
        except (OSError, HTTPException) as error:
            raise OSError(
                f"could not download {url} ({error}).\n"
                "Pass a local copy instead: --dataset=path/to/input.txt"
            ) from error
        with atomic_write(path) as file:
            file.write(content)
    return [path], []
