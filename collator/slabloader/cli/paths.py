"""Paths as people type and paste them."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from slabloader.cli.errors import BadInput

_QUOTES = "\"'`\u201c\u201d\u2018\u2019"
_INVISIBLE = " \t\r\n\u00a0\ufeff\u200b\u202a\u202c"


def trimmed(text: str) -> str:
    return text.strip(_INVISIBLE + _QUOTES)


def existing_path(text: str, *suffixes: str) -> Path:
    """The text itself if that exists, so that no odd name is out of reach. Else what it most likely means."""
    plain = trimmed(text)
    if not plain:
        raise BadInput("the path is empty. If it came from a shell variable, check that this is set.")
    if plain.lower().startswith("file://"):
        plain = unquote(urlsplit(plain).path)
    elif "://" in plain:
        raise BadInput(f"{plain} is a URL. Download it first, and give its path.")
    plain = os.path.expanduser(os.path.expandvars(plain))
    for reading in (text, plain, re.sub(r"\\(\W)", r"\1", plain), plain.replace("\\", "/")):
        for suffix in ("", *suffixes):
            if os.path.exists(reading + suffix):
                return Path(reading + suffix)
    try:
        os.stat(plain)
    except (FileNotFoundError, ValueError):
        pass
    except OSError as error:
        raise BadInput(f"cannot reach {plain}: {error.strerror}.") from None
    raise BadInput(f"{plain} does not exist{'' if os.path.isabs(plain) else f' in {os.getcwd()}'}.")
