"""Keep credentials out of messages."""

import os
import re
from collections.abc import Iterator, Mapping

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection_string", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")


def without_credentials(text: str) -> str:
    """Drop passwords and signatures from the URLs in `text`."""
    text = re.sub(r"(?<=://)([^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    return re.sub(r"(\bhttps?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


def scrub(error: BaseException, options: Mapping[str, object]) -> str:
    """The text of a library's error, which may quote what it was given."""
    text = without_credentials(str(error)).strip() or type(error).__name__
    secrets = [*_secrets(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return " ".join(text.split())


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, given in options.items():
        if isinstance(given, Mapping):
            yield from _secrets(given)
        elif isinstance(given, str) and _SECRET_NAME.search(name):
            yield given
