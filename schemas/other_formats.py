"""The headers of other trainers' token files, which a build reads and `export` writes."""

import struct

MEGATRON_HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the code of the ids' type, the sequences, and the documents' bounds.

Then come each sequence's int32 length, its int64 byte in the .bin, and the int64 sequence at each bound.
"""
MEGATRON_MAGIC_AND_VERSION = (b"MMIDIDX\0\0", 1)

LLMC_HEADER_BYTES = 1024
LLMC_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
"""The header has int32s: these two, the number of tokens, and zeros."""
