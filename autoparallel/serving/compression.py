"""Decompresses request bodies in bounded memory and linear time."""

import zlib

from autoparallel.errors import InputError

ENCODINGS = ("gzip", "deflate")
_ZLIB_OR_GZIP_HEADER = zlib.MAX_WBITS + 32
_CHUNK_BYTES = 8192  # zlib copies the unused rest of its input at the end of every member
_MAX_MEMBER_COUNT = 65536


def decompress_body(body: bytes, max_bytes: int) -> bytes | None:
    """Return the contents of all gzip or zlib members in `body`, or None if they exceed `max_bytes`."""
    plain, offset = bytearray(), 0
    for _ in range(_MAX_MEMBER_COUNT):
        member = zlib.decompressobj(_ZLIB_OR_GZIP_HEADER)
        while not member.eof:
            if not (chunk := body[offset : offset + _CHUNK_BYTES]):
                raise InputError("The request cannot be decompressed: it ends before its checksum.")
            try:
                plain += member.decompress(chunk, max_bytes + 1 - len(plain))
            except zlib.error as error:
                raise InputError(f"The request cannot be decompressed: {error}.") from error
            if len(plain) > max_bytes:
                return None
            offset += len(chunk) - len(member.unused_data)
        if offset == len(body):
            return bytes(plain)
    raise InputError(f"The request cannot be decompressed: it has more than {_MAX_MEMBER_COUNT:,} members.")
