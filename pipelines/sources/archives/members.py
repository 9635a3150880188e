"""An archive's members, as files that are read in their turn. A member's name is never used as a path."""

import contextlib
import io
import itertools
import os
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from shardmill.pipelines.runtime.terminal import one_line
from shardmill.pipelines.sources.base import Advance, RawFile, SourceFile, position_after_seek
from shardmill.pipelines.sources.formats.choose import is_zip, named_format
from shardmill.pipelines.sources.formats.columnar import Arrow
from shardmill.pipelines.sources.formats.streams import (
    BUFFER_BYTES,
    CORRUPTION,
    compression_of,
    open_content,
    raise_if_out_of_memory,
)
from shardmill.schemas.errors import SourceError

_MOST_HELD_BYTES = 2**28
_MOST_PADDING_BYTES = 2**26
_UNFINISHED = "as an unfinished download does; fetch it again"
# `zipfile` bounds what one read of deflated data gives, but not of bzip2 or LZMA.
_UNBOUNDED_STEP_BYTES = 256
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, *CORRUPTION)


class BrokenError(Exception):
    """`file` is lost from here on. The readers of its members let this pass, as the fault is not theirs."""

    def __init__(self, file: SourceFile, cause: str, taints: bool = False) -> None:
        super().__init__(cause)
        self.file = file
        self.taints = taints
        """Whether what was read of `file` before may be wrong as well."""
        self.met_at: SourceFile | None = None
        """The member that was being read, if any."""

    @property
    def place(self) -> str:
        return (self.met_at or self.file).location


class Member:
    """A `SourceFile` that can be read once, before the archive moves on to the next."""

    identity = None
    is_remote = False

    def __init__(self, archive: SourceFile, name: str, size: int, is_file: bool) -> None:
        parts = name.replace("\\", "/").split("/")
        self.name = "/".join(part for part in parts if part not in ("", ".", ".."))
        self.size, self.is_file = size, is_file
        self._archive = archive
        self.read_on: Callable[[int], bytes] = lambda size: b""
        """Gives the next bytes, and fewer than were asked for only at the end."""
        self.check_name: Callable[[], None] = lambda: None
        """Raises if the name is damaged. Reading does too, so this is for a member that is passed over."""
        self._held: IO[bytes] | None = None

    @property
    def path(self) -> str:
        """From the outermost archive, in which inner archives count as folders."""
        return f"{self._archive.path}/{self.name}" if isinstance(self._archive, Member) else self.name

    @property
    def location(self) -> str:
        return f"{self._archive.location}, member {one_line(self.name[-300:])}"

    def is_within(self, file: SourceFile) -> bool:
        """Whether this is `file`, or a member of it at any depth."""
        above = self._archive
        return file is self or (above.is_within(file) if isinstance(above, Member) else file is above)

    def measured(self) -> Self:
        return self

    def can_seek(self) -> bool:
        return False

    @contextlib.contextmanager
    def held(self) -> Iterator[Self]:
        """Meanwhile it can be read again, in any order. A large one is kept in a temporary file."""
        if self._held:
            yield self
            return
        with tempfile.SpooledTemporaryFile(_MOST_HELD_BYTES) as self._held:
            try:
                while block := self.read_on(BUFFER_BYTES):
                    self._held.write(block)
            except OSError as error:
                raise SourceError(
                    f"{self.location} needs a temporary file ({error}); set TMPDIR, or unpack the archive"
                ) from None
            yield self

    def open(self) -> RawFile:
        return _OpenMember(self, self._held)


class _OpenMember(RawFile):
    def __init__(self, member: Member, held: IO[bytes] | None) -> None:
        super().__init__()
        self._member, self._held, self._position = member, held, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = position_after_seek(offset, whence, self._position, self._member.size)
        assert self._held or position == self._position
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        output, count = memoryview(buffer).cast("B"), 0
        if self._held:
            self._held.seek(self._position)
        read = self._held.read if self._held else self._member.read_on
        while count < len(output) and (data := read(min(len(output) - count, BUFFER_BYTES))):
            output[count : count + len(data)] = data
            count += len(data)
        self._position += count
        return count


def members_of(archive: SourceFile, advance: Advance) -> Iterator[Member]:
    """In the order in which they are stored, without the folders. Damage raises `BrokenError`."""
    return _zip_members(archive, advance) if is_zip(archive.name) else _tar_members(archive, advance)


class _TarStream:
    """What `tarfile` reads from. Left to itself, it takes a cut or a damaged header for the archive's end."""

    def __init__(self, archive: SourceFile, stream: io.BufferedReader) -> None:
        self._archive, self._stream, self._position = archive, stream, 0
        self._is_compressed = bool(compression_of(archive.name))
        self._can_skip = not self._is_compressed and not archive.is_remote and archive.can_seek()
        self._last = b""

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise self.damaged("a member's size is negative")
        if self._can_skip:
            self._position = self._stream.seek(min(position, self._archive.size or 0))
        while self._position < position:
            self.read(min(position - self._position, BUFFER_BYTES))

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 4 * BUFFER_BYTES:  # Members are read in blocks, so this is a header.
            raise self.damaged(f"a header claims {size:,} bytes")
        self._last = self._read_some(size)
        if len(self._last) < size:
            raise self._cut_short()
        return self._last

    def finish(self) -> None:
        """Check the end. The compression's checksum comes after it."""
        if self._last.strip(b"\0"):
            raise self.damaged(f"the header at byte {self._position - len(self._last):,} is not valid")
        end = self._position
        for _ in range(_MOST_PADDING_BYTES // BUFFER_BYTES):
            if not (block := self._read_some(BUFFER_BYTES)):
                break
            if block.strip(b"\0"):
                raise self.damaged(
                    "more follows its end; if archives were joined with `cat`, give them one by one"
                )
        # Zeros mark a tar's end, and fill its last record. Only a compression's checksum vouches for more.
        if self._position - end > (_MOST_PADDING_BYTES - 1 if self._is_compressed else tarfile.RECORDSIZE):
            cause = f"the archive has only zeros from byte {end - tarfile.BLOCKSIZE:,}, {_UNFINISHED}"
            raise BrokenError(self._archive, f"{cause}. If `tar -b` wrote them, unpack it")

    def damaged(self, why: object) -> BrokenError:
        cause = f"the archive is damaged, or is no tar ({why}); fetch it again, or leave it out"
        return BrokenError(self._archive, cause, taints=self._is_compressed)

    def _cut_short(self) -> BrokenError:
        remedy = "fetch it again"
        if self._position < tarfile.BLOCKSIZE:
            remedy += ", or rename it if it is no tar"
        return BrokenError(self._archive, f"the archive is cut short here; {remedy}")

    def _read_some(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except EOFError:
            raise self._cut_short() from None
        except CORRUPTION as error:
            raise_if_out_of_memory(error)
            raise self.damaged(error) from None
        self._position += len(data)
        return data


def _tar_members(archive: SourceFile, advance: Advance) -> Iterator[Member]:
    with open_content(archive, advance) as content:
        stream: Any = _TarStream(archive, content)
        try:
            with tarfile.TarFile(fileobj=stream, encoding="utf-8") as tar:
                while entry := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # Or memory grows with the archive.
                    if entry.size < 0:
                        raise stream.damaged("a member's size is negative")
                    if not entry.isdir():
                        member = Member(archive, entry.name, entry.size, entry.isreg())
                        if entry.isreg():
                            member.read_on = tar.extractfile(entry).raw.read  # type: ignore[union-attr]
                            if _cannot_end_in_zeros(member.name) and not compression_of(archive.name):
                                member.read_on = _refusing_zeros(member)
                        yield member
        except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
            raise stream.damaged(error) from None
        stream.finish()


def _cannot_end_in_zeros(name: str) -> bool:
    return named_format(name) not in (None, Arrow) and not compression_of(name)


def _refusing_zeros(member: Member) -> Callable[[int], bytes]:
    """A plain tar has no checksum that would show where a download stopped."""
    read, left, tail = member.read_on, member.size, b""

    def read_on(size: int) -> bytes:
        nonlocal left, tail
        data = read(size)
        left, tail = left - len(data), (tail + data[-8:])[-8:]
        if not left and tail == bytes(8):
            raise BrokenError(member, f"it ends in zeros, {_UNFINISHED}")
        return data

    return read_on


def _open_zip(stream: io.BufferedReader) -> zipfile.ZipFile:
    """`zipfile` does not count the entries, so a damaged length in one would hide those after it."""
    directory = zipfile.ZipFile(stream)
    stated = zipfile._EndRecData(stream)[zipfile._ECD_ENTRIES_TOTAL]  # type: ignore[attr-defined]
    found = len(directory.infolist())
    if found < stated and stated != 0xFFFF:  # Old tools write this, or the count's low bits, for any more.
        raise zipfile.BadZipFile(f"it lists {found:,} of its {stated:,} members")
    # It also takes the last zip in a file for the only one, and what comes before for a program's code.
    stream.seek(0)
    starts = [entry.header_offset for entry in directory.infolist()]
    if stream.read(4) == b"PK\3\4" and 0 not in starts:
        raise zipfile.BadZipFile("it does not list its first member, as when zips are joined with `cat`")
    return directory


def _zip_members(archive: SourceFile, advance: Advance) -> Iterator[Member]:
    with archive.open() as raw:
        try:
            directory = _open_zip(io.BufferedReader(raw, BUFFER_BYTES))
        except _ZIP_DAMAGE as error:
            cause = f"the archive is damaged or cut short, or is no zip ({error})"
            raise BrokenError(archive, f"{cause}; fetch it again, or leave it out") from None
        entries = sorted(directory.infolist(), key=lambda entry: entry.header_offset)
        if any(a.header_offset + a.compress_size >= b.header_offset for a, b in itertools.pairwise(entries)):
            raise BrokenError(archive, "its members overlap, as those of a zip bomb do; leave it out")
        raw.advance = advance
        raw.expect([(0, archive.size or 0)])
        for entry in entries:
            if entry.file_size or not entry.filename.endswith(("/", "\\")):
                member = Member(
                    archive, entry.filename, entry.file_size, not stat.S_ISLNK(entry.external_attr >> 16)
                )
                with contextlib.closing(_ZipEntry(directory, entry, member)) as content:
                    member.read_on, member.check_name = content.read, content.check_name
                    yield member


class _ZipEntry:
    """It is opened by the first read. Each entry has its own checksum, so damage loses only that member."""

    def __init__(self, directory: zipfile.ZipFile, entry: zipfile.ZipInfo, member: Member) -> None:
        self._directory, self._entry, self._member = directory, entry, member
        self._opened: Any = None

    def read(self, size: int) -> bytes:
        if self._entry.flag_bits & 1:
            raise BrokenError(self._member, "it is encrypted; unpack the archive with its password")
        try:
            self._opened = self._opened or self._directory.open(self._entry)
            if self._entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                return bytes(self._opened.read(size))
            self._opened.MIN_READ_SIZE = _UNBOUNDED_STEP_BYTES
            data = bytearray()
            while step := self._opened.read(min(_UNBOUNDED_STEP_BYTES, size - len(data))):
                data += step
            return bytes(data)
        except NotImplementedError as error:
            raise BrokenError(self._member, f"Python cannot read it ({error}); unpack the archive") from None
        except _ZIP_DAMAGE as error:
            raise_if_out_of_memory(error)
            raise BrokenError(self._member, f"it is damaged ({error}); fetch it again", taints=True) from None

    def check_name(self) -> None:
        """The directory has no checksum, but opening compares its name with the one before the data."""
        try:
            self._directory.open(self._entry).close()
        except RuntimeError:
            pass  # It is encrypted, or compressed in an unknown way, which is seen after the name.
        except _ZIP_DAMAGE as error:
            raise BrokenError(self._member, f"it is damaged ({error}); fetch it again") from None

    def close(self) -> None:
        if self._opened:
            self._opened.close()
