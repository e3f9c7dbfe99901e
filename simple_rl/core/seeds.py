"""Every random number derives from the seed and from where it is used, never from a stream."""

import hashlib


def derive(*where: int | str) -> int:
    """A 31-bit seed, which envs and JAX both accept."""
    digest = hashlib.blake2b(repr(where).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1
