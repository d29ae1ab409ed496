"""The text, as bytes, and the batches drawn from it."""

import pathlib

import numpy as np

from bench.train.options import UsageError


def load_text(path: pathlib.Path | None, length: int) -> np.ndarray:
    """Reads the file as bytes. Without a file, returns the English help topics that ship with Python."""
    try:
        if path is None:
            from pydoc_data.topics import topics

            text = "\n".join(topics[name] for name in sorted(topics)).encode()
        else:
            text = path.read_bytes()
    except (OSError, ImportError) as error:
        raise UsageError(f"can't read the text: {error}. Name a text file with --text.") from error
    if len(text) <= length:
        raise UsageError(
            f"the text has {len(text)} bytes, and --length {length} needs at least {length + 1}."
        )
    return np.frombuffer(text, np.uint8)


def unigram_entropy(text: np.ndarray) -> float:
    """The lowest loss, in nats, that a model can reach without looking at the preceding bytes."""
    # In pieces, because bincount first widens its input to 8 bytes an element.
    pieces = np.array_split(text, text.size // 2**24 + 1)
    counts = np.sum([np.bincount(piece, minlength=256) for piece in pieces], axis=0)
    shares = counts[counts > 0] / text.size
    return float(np.sum(shares * np.log(1 / shares)))


def batch_at(text: np.ndarray, seed: int, step: int, batch: int, length: int) -> np.ndarray:
    """`[batch, length + 1]` tokens. They depend only on the arguments, so resuming needs no data state."""
    starts = np.random.default_rng([seed, step]).integers(text.size - length, size=batch)
    return text[starts[:, None] + np.arange(length + 1)].astype(np.int32)
