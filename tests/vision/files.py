"""Small files in the formats of the data sets, and a local server for them."""

import struct
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler


def idx(shape, body):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + body


def write_mnist(folder, images, pack=bytes, suffix=""):
    """The test set is the training set backwards."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = bytes(at % 10 for at in range(len(images)))
    for split, step in (("train", 1), ("t10k", -1)):
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(images.shape, images[::step].tobytes())))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx([len(labels)], labels[::step])))
    return folder


@contextmanager
def serving(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}"
        finally:
            http.shutdown()
