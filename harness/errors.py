"""Exception types, and helpers that format error messages."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from urllib.error import HTTPError

_OS_ERROR_HINTS = {
    FileExistsError: "move it, or choose another path",
    FileNotFoundError: "check the path",
    IsADirectoryError: "name a file",
    NotADirectoryError: "a component of the path is a file, not a directory",
    PermissionError: "change its permissions, or choose another path",
}
_STATUS_EXPLANATIONS = {
    401: "the repository is gated or private, and the request had no valid token; accept the terms on the "
    "repository's page, then run 'hf auth login' or set HF_TOKEN",
    403: "access is denied; request access on the repository's page and wait for approval, and check that "
    "the token may read gated repositories and that no proxy blocks the request",
    404: "the repository or file does not exist on that server, or is private to another account; "
    "check the name, and HF_ENDPOINT if it is set",
    429: "the server's rate limit is exceeded; retry later, or set HF_TOKEN for a higher limit",
}


class HarnessError(Exception):
    """Invalid usage or input. The message names the cause and the fix."""


class MissingDataError(HarnessError):
    """A dataset, or an input needed to generate one, is not available on this machine."""


def format_suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a hint for an unknown `word`: the closest of `choices`, or else all of them."""
    names = list(choices)
    if matches := get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean '{matches[0]}'?"
    return f"choose from {', '.join(names)}" if names else "there is none to choose from"


def describe_non_file(path: Path) -> str:
    """Return why `path` is not a regular file, as a predicate to follow the path in a message."""
    if path.is_dir():
        return "is a directory; name a file"
    if path.exists():
        return "is not a regular file; name one"
    if path.is_symlink():
        return f"is a link to {path.readlink()}, which does not exist; fix or remove the link"
    return "does not exist; check the path"


def format_error(error: Exception) -> str:
    """Format an OSError as `file: cause; fix`, explain a MemoryError, and return other messages as is."""
    if isinstance(error, MemoryError):
        return "out of memory; free some, or use fewer or smaller images"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return "; ".join(
            filter(None, [f"{error.filename}: {error.strerror}", _OS_ERROR_HINTS.get(type(error))])
        )
    return str(error)


@contextmanager
def translate_path_errors() -> Iterator[None]:
    """Raise HarnessError for pathlib's RuntimeErrors on a symlink loop or an unknown home directory."""
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith("Symlink loop"):
            raise HarnessError(f"{error}; fix or remove the link") from error
        if str(error).startswith("Could not determine home"):
            raise HarnessError(
                "a path's ~ names no known home directory; write ~/ or ./ before it"
            ) from error
        raise


def map_collecting_errors[Key, Value](
    keys: Iterable[Key], function: Callable[[Key], Value]
) -> dict[Key, Value]:
    """Return `function(key)` for each of `keys`, or raise one HarnessError that lists every failure."""
    values, errors = {}, []
    for key in keys:
        try:
            values[key] = function(key)
        except HarnessError as error:
            errors.append(error)
    if errors:
        raise HarnessError("\n".join(dict.fromkeys(map(str, errors)))) from errors[0]
    return values


def explain_http_error(error: BaseException | None) -> str | None:
    """Return the URL, status, cause and remedy of the HTTP error behind `error`, or None if there is none.

    The hub client reports most statuses as a connection error, and keeps the HTTP error as its `__cause__`.
    """
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None:
        if isinstance(error, HfHubHTTPError):
            return _explain_status(str(error.response.url), error.response.status_code)
        if isinstance(error, HTTPError):  # timm downloads some weights through torch.hub
            return _explain_status(error.url, error.code)
        error = error.__cause__
    return None


def _explain_status(url: str, status: int) -> str:
    explanation = _STATUS_EXPLANATIONS.get(status, "the server did not serve the request; retry later")
    return f"{url.partition('?')[0]} returned HTTP {status}: {explanation}"  # a query may hold a signature
