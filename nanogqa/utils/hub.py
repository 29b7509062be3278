"""Files of a Hugging Face model, from a directory or from the hub."""

from pathlib import Path
from types import ModuleType

from nanogqa.utils import files
from nanogqa.utils.optional import require_package

GPT2_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


def is_missing_file(error: BaseException | None, errors: ModuleType) -> bool:
    """Whether `error` was caused by a 404 for the file, and not for its repository or revision.

    The status code is checked because a mirror's 404 lacks the header that the client needs to
    raise RemoteEntryNotFoundError. `errors` is huggingface_hub.errors.
    """
    if error is None:
        return False
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    status_code = getattr(getattr(error, "response", None), "status_code", None)
    return status_code == 404 or is_missing_file(error.__cause__, errors)


def is_absent_from_cached_listing(client: ModuleType, repo_id: str, name: str) -> bool:
    """`hf download` caches the repository's file listing, which answers without a request."""
    try:
        return all(file.path != name for file in client.get_cached_repo_tree(repo_id))
    except client.errors.CachedRepoTreeNotFoundError:
        return False


def find_file(source: str, name: str) -> Path | None:
    """The file `name` of a directory or a hub id, or None if the model has no such file.

    Any other failure raises ValueError: an optional file may hold a chat template or a stop token.
    """
    if Path(source).is_dir():
        path = Path(source, name)
        return path if path.is_file() else None
    client = require_package("huggingface_hub", f"Downloading {source}")
    repo_id = f"openai-community/{source}" if source in GPT2_NAMES else source
    try:
        cached = client.try_to_load_from_cache(repo_id, name)  # saves a request
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None  # a 404 is cached too
        if is_absent_from_cached_listing(client, repo_id, name):
            return None
        return Path(client.hf_hub_download(repo_id, name))
    except Exception as error:  # a dropped connection raises the HTTP library's own errors
        if is_missing_file(error, client.errors):
            return None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is not a path, and the hub request for its {name} failed: {cause}\n"
            "Try again, or pass the directory of a complete download."
        ) from error


def require_file(source: str, name: str) -> Path:
    path = find_file(source, name)
    if path is None:
        raise ValueError(f"{source} has no {name}")
    return path


def read_json(source: str, name: str) -> files.JSONObject:
    """The file's contents, or {} if the model has no such file."""
    path = find_file(source, name)
    return files.read_json(path) if path else {}
