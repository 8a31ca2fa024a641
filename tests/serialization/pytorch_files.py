import io
import zipfile

import torch

import minidl


def saved(value, zipped=True, **options):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


def load(content, **options):
    return minidl.load(io.BytesIO(content), **options)


def entry(content, name):
    return zipfile.ZipFile(io.BytesIO(content)).read(f"archive/{name}")


def rezipped(content, changes=None, method=zipfile.ZIP_STORED):
    """The archive with some entries replaced, or left out for None, and with right checksums."""
    names = [name.partition("/")[2] for name in zipfile.ZipFile(io.BytesIO(content)).namelist()]
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in ({name: entry(content, name) for name in names} | (changes or {})).items():
            if data is not None:
                archive.writestr(f"archive/{name}", data)
    return stream.getvalue()
