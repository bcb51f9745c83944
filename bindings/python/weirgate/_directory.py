"""The directory of an application that names no store."""

import hashlib
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

from ._errors import StorageError


def application(module: str) -> str:
    """The name of the application in `module`, which for a script is that of its file."""
    if module not in ("__main__", "__mp_main__"):
        return module
    main = sys.modules[module]
    return main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", "main")).stem


def private_directory(application: str) -> Path:
    """The same for every process of this user's application, wherever its code lies.

    There is no second choice: workers that chose differently would each admit the whole limit.
    """
    try:
        parent = Path(tempfile.gettempdir(), f"weirgate-{os.geteuid()}")
        parent.mkdir(mode=0o700, exist_ok=True)
        # Another user may have made it first, or put a link in its place.
        found = parent.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise PermissionError(f"{parent} is not a directory that only this user can reach")
    except OSError as cause:
        error = StorageError(f"the workers have nowhere to share their limits, so name `state` or `redis`: {cause}")
        error.kind = "io"
        raise error from cause
    name = "\0".join(filter(None, [application, os.environ.get("WEIRGATE_APP")]))
    return parent / f"{re.sub('[^A-Za-z0-9_.]', '-', name)[-60:]}-{digest(name)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
