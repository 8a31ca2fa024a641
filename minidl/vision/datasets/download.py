"""Fetches a data set's file. It appears under its name whole and checked, or not at all."""

import hashlib
import http.client
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from tqdm import tqdm

from minidl.vision.datasets.base import DataError

TIMEOUT_SECONDS = 15
MAX_BYTES = 256 << 20  # the largest file, CIFAR-10's, has 171 MB
_BLOCK_BYTES = 1 << 16


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """Several processes may write the same path at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fetch(url: str, file: BinaryIO, md5: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        tqdm(desc=url, total=getattr(response, "length", None), unit="B", unit_scale=True) as progress,
    ):
        while block := response.read(_BLOCK_BYTES):
            digest.update(block)
            progress.update(file.write(block))
            if file.tell() > MAX_BYTES:
                raise DataError(f"it goes on past {MAX_BYTES:,} bytes")
    if digest.hexdigest() != md5:
        raise DataError(f"its {file.tell():,} bytes have the MD5 {digest.hexdigest()}, and not {md5}")


def download(urls: Iterable[str], path: Path, md5: str) -> None:
    """From the first of the addresses that gives the right bytes."""
    failures = ""
    with written_whole(path) as file:
        for url in urls:
            try:
                return _fetch(url, file, md5)
            except (DataError, OSError, http.client.HTTPException) as error:
                failures += f"\n  {url}: {error}"
                file.seek(0)
                file.truncate()
        raise DataError(f"could not download {path.name}; fetch it another way, and put it in {path.parent}{failures}")
