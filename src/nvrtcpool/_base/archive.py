"""What bundles and packs share: a ZIP archive that holds only data, with a manifest in JSON that gives its format."""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nvrtcpool_worker.common.wire import to_c

from .errors import ConfigError, Error
from .text import MAX_TEXT_BYTES

MAX_UNPACKED = 3 * MAX_TEXT_BYTES
_OF_A_BAD_MANIFEST = EOFError, RuntimeError, LookupError, TypeError, ValueError, AttributeError, OverflowError


def zipped(members: Mapping[str, bytes], stored: Container[str] = ()) -> bytes:
    """Makes a ZIP archive, in which the members in `stored` are not compressed.

    No member has a date, so equal members give an equal file.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(
                zipfile.ZipInfo(name), data, zipfile.ZIP_STORED if name in stored else zipfile.ZIP_DEFLATED
            )
    return buffer.getvalue()


@contextmanager
def reading(path: object, what: str) -> Iterator[None]:
    """Turns every fault of the file into a ConfigError, which says that the file is not `what`."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, struct.error, *_OF_A_BAD_MANIFEST) as error:
        raise ConfigError(f"{path} is not {what}: {error}") from None


def manifest_of(archive: zipfile.ZipFile, name: str, version: int, to_unpack: Iterable[zipfile.ZipInfo]) -> Any:
    """Reads the manifest of an archive of any format up to `version`."""
    if sum(member.file_size for member in to_unpack) > MAX_UNPACKED:
        raise ValueError(f"it is too large: it unpacks to more than {MAX_UNPACKED >> 20} MiB")
    if name not in archive.namelist():
        raise ValueError(f"it has no {name}")
    manifest = json.loads(archive.read(name))
    if manifest["format"] not in range(1, version + 1):
        raise ValueError(f"it has format {manifest['format']!r}, which needs a newer nvrtcpool")
    return manifest


def checked_text(value: object) -> str:
    """Returns a name or a flag from a manifest. Raises ValueError unless it is a string without a NUL."""
    if not isinstance(value, str) or b"\0" in to_c(value):
        raise ValueError(f"{value!r:.60} stands where a name or a flag should")
    return value
