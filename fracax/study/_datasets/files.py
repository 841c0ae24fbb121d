"""Downloads dataset files, and lists the contents of directories and zip archives."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

import pooch

type DataFile = Path | zipfile.Path
type FileIndex = dict[PurePosixPath, DataFile]
"""Files by their path relative to a directory or archive."""


def download_file(url: str, file_name: str, sha256: str) -> Path:
    """Returns the cached file, downloading it if it is missing or fails its checksum."""
    cache_directory = pooch.os_cache("fracax")
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", file_name, cache_directory))
    except (OSError, ValueError) as error:
        # Pooch raises exactly ValueError for a checksum; an invalid proxy raises a subclass.
        cause = "checksum mismatch" if type(error) is ValueError else type(error).__name__
        cached_path = cache_directory / file_name
        # Pooch downloads a file that is already cached only if that copy fails its checksum.
        prefix = f"The cached {cached_path} is corrupt. " if cached_path.exists() else ""
        raise ValueError(
            f"{prefix}Could not download {url}: {cause}. Check the network and any proxy, or "
            "download the data manually and pass its path (--data-path)."
        ) from error


@contextmanager
def wrap_read_errors(path: DataFile) -> Iterator[None]:
    """Converts I/O, decompression and parsing errors to a ValueError that names `path`."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise ValueError(
            f"Could not read {path}: {cause}. Pass a complete copy of the published data, "
            "or omit the path to download it."
        ) from error


def list_files(source: Path, name_pattern: str, exit_stack: ExitStack) -> FileIndex:
    """Lists the files in the zip archive or directory `source`.

    If no file name in a directory matches `name_pattern`, the members of its top-level zip
    archives are listed too. The archives stay open until `exit_stack` closes.
    """
    files: FileIndex = {}
    archive_paths = [source]
    if source.is_dir():
        paths = sorted(path for path in source.rglob("*") if path.is_file())
        files = {PurePosixPath(path.relative_to(source).as_posix()): path for path in paths}
        is_extracted = any(re.fullmatch(name_pattern, path.name) for path in paths)
        archive_paths = [] if is_extracted else sorted(source.glob("[!.]*.zip"))
    for archive_path in archive_paths:
        with wrap_read_errors(archive_path):
            archive = exit_stack.enter_context(zipfile.ZipFile(archive_path))
        prefix = PurePosixPath("" if archive_path == source else archive_path.name)
        member_names = (name for name in archive.namelist() if not name.endswith("/"))
        files |= {prefix / name: zipfile.Path(archive, name) for name in member_names}
    return files
