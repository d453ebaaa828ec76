"""The units of GPU code in a binary. NVIDIA does not document the layout; docs/audit.md gives the sources."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from cudamatrix.rules.binaries.elf import SHT_NOBITS, SHT_RELA, Elf, rows_of
from cudamatrix.rules.binaries.payload import UNNAMED, Codec, Payload, describe, release_of_cubin
from cudamatrix.rules.binaries.window import UnreadableError, Window
from cudamatrix.rules.code import Code, release_of_ptx
from cudamatrix.rules.units import Unit
from cudamatrix.rules.versions import Version

MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
MAX_UNITS = 100_000
MAX_ENTRIES = 1000

_CONTAINER = struct.Struct("<8sQ")
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_GROUP = struct.Struct("<II")
_WRAPPER = struct.Struct("<IIQ8x")
_RELOCATION = struct.Struct("<Q8xQ")
_PTX, _CUBIN, _LTO, _CONCATENATED = 1, 2, 8, 0x100
_LZ4, _ZSTD, _ONE_CHIP, _ONE_FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
# Our own flag, above the 64 bits of the header.
_IN_GROUP = 1 << 64


def units_of_host_file(elf: Elf) -> list[Unit]:
    final, relocatable = elf.named(b".nv_fatbin"), elf.named(b"__nv_relfatbin")
    if len(final) > 1 or len(relocatable) > 1:
        raise UnreadableError("it has several fatbin sections of one name")
    if not final and not relocatable and elf.named(b".nvFatBinSegment"):
        raise UnreadableError("it registers GPU code that is in no fatbin section")
    units, parts = (
        {
            section.address + offset: unit
            for section in sections
            if section.type != SHT_NOBITS
            for offset, unit in read_units(elf.content(section))
        }
        for sections in (final, relocatable)
    )
    linked = _device_linked(elf) & units.keys() if parts else set()
    if not linked:
        return [*units.values(), *parts.values()]
    sources = frozenset(part.codes for part in parts.values() if part.codes or part.opaque)
    kernel = next((part.kernel for part in parts.values() if part.kernel and part.codes), None)
    return [
        replace(unit, parts=sources, kernel=unit.kernel or kernel) if address in linked else unit
        for address, unit in units.items()
    ]


def unit_of_cubin(elf: Elf) -> Unit:
    if elf.abi_version not in (7, 8) or not elf.sections:
        raise UnreadableError(f"it is a cubin of an unknown layout (ABI version {elf.abi_version})")
    if elf.abi_version == 7:
        sm, one_chip = elf.flags & 0xFF, bool(elf.flags & 0x800)
    else:
        sm, one_chip = elf.flags >> 8 & 0xFF, bool(elf.flags & 0x8) or _is_arch_specific(elf)
    # Before Hopper there was no `a` target, and the bit meant something else.
    code = _code(_CUBIN, sm, _ONE_CHIP if one_chip and sm >= 90 else 0, 0, 0)
    has_kernels = any(section.name.startswith(b".text.") for section in elf.sections)
    return Unit(frozenset([code]), UNNAMED if has_kernels else None, cuda=release_of_cubin(elf.window.head(64)))


def read_units(section: Window) -> Iterator[tuple[int, Unit]]:
    """Yield the offset and the unit of each fatbin container in the section."""
    offset = 0
    for _ in range(MAX_UNITS):
        if offset >= section.size:
            return
        start = section.read(offset, min(4096, section.size - offset), "a fatbin")
        if padding := len(start) - len(start.lstrip(b"\0")):
            offset += padding
            continue
        magic, size = section.unpack(_CONTAINER, offset, "a fatbin")
        if magic != MAGIC:
            raise UnreadableError("a fatbin has an unknown header")
        yield offset, _read_unit(section.part(offset + _CONTAINER.size, size, "a fatbin"))
        offset += _CONTAINER.size + size
    raise UnreadableError(f"it has more than {MAX_UNITS} fatbins")


def _read_unit(container: Window) -> Unit:
    payloads: dict[Code, Payload] = {}
    others, has_abi_8 = set(), False
    for count, (kind, sm, flags, major, minor, payload) in enumerate(_entries(container)):
        if count >= MAX_ENTRIES:
            raise UnreadableError(f"a fatbin has more than {MAX_ENTRIES} entries")
        if kind in (_PTX, _CUBIN):
            payloads[_code(kind, sm, flags, major, minor)] = payload
            has_abi_8 |= kind == _CUBIN and sm < 100 and (major, minor) == (1, 8)
        else:
            others.add(kind)
    if not payloads:
        return Unit(frozenset(), UNNAMED if others else None, opaque=bool(others))
    # Where #if leaves a kernel out, it does so for old GPUs.
    newest = max(payloads, key=lambda code: (code.kind == "sass", code.sm))
    kernel, cuda = describe(payloads[newest], newest.kind)
    releases = [cuda, *(release_of_ptx(code.isa) for code in payloads if code.isa), 13 if has_abi_8 else None]
    release = max(filter(None, releases), default=None)
    return Unit(frozenset(payloads), kernel, opaque=bool(others - {_LTO}), cuda=release)


def _entries(container: Window) -> Iterator[tuple[int, int, int, int, int, Payload]]:
    offset = 0
    while offset < container.size:
        kind, header, padded, packed, minor, major, sm, flags, size = container.unpack(_ENTRY, offset, "a fatbin entry")
        if header < _ENTRY.size or packed > padded:
            raise UnreadableError("a fatbin entry has impossible sizes")
        container.part(offset + header, padded, "a fatbin entry")
        codec: Codec = "zstd" if flags & _ZSTD else "lz4" if flags & _LZ4 else "none"
        stored = Window(container.file, container.start + offset + header, packed or padded)
        payload = Payload(stored, codec, 0, padded if codec == "none" else size)
        if kind == _CONCATENATED:
            yield from _members(container.part(offset, header, "a fatbin entry"), payload)
        else:
            yield kind, sm, flags, major, minor, payload
        offset += header + padded


def _members(header: Window, shared: Payload) -> Iterator[tuple[int, int, int, int, int, Payload]]:
    """Yield the entries that nvcc's --concat compressed into one, from the list in its header."""
    count, table_size = header.unpack(_GROUP, _ENTRY.size, "a concatenated entry")
    stride, rest = divmod(table_size - _GROUP.size, count or 1)
    if not count or rest or stride < _ENTRY.size:
        raise UnreadableError("the members of a concatenated entry do not add up")
    for index in range(count):
        at = _ENTRY.size + _GROUP.size + index * stride
        kind, skip, size, _, minor, major, sm, flags, _ = header.unpack(_ENTRY, at, "a concatenated entry")
        if skip + size > shared.size or kind == _CONCATENATED:
            raise UnreadableError("the members of a concatenated entry do not add up")
        yield kind, sm, flags | _IN_GROUP, major, minor, replace(shared, skip=skip, size=size)


@lru_cache(maxsize=1024)
def _code(kind: int, sm: int, flags: int, major: int, minor: int) -> Code:
    if not 10 <= sm < 1000:
        raise UnreadableError(f"it has code for sm_{sm}, which is no architecture")
    return Code(
        "ptx" if kind == _PTX else "sass",
        sm,
        "a" if flags & _ONE_CHIP else "f" if flags & _ONE_FAMILY else "",
        Version.parse(f"{major}.{minor}") if kind == _PTX else None,
        bool(flags & _ZSTD),
        bool(flags & _IN_GROUP),
    )


def _device_linked(elf: Elf) -> set[int]:
    """The addresses of the units that nvlink made from relocatable code. Their wrappers have version 2."""
    pointers = {
        section.address + index * _WRAPPER.size + 8: address
        for section in elf.named(b".nvFatBinSegment")[:1]
        for index, (_, version, address) in enumerate(rows_of(_WRAPPER, elf.read(section)))
        if version == 2
    }
    if not all(pointers.values()):
        # Some linkers leave the pointer empty, for the loader to fill in.
        relocations = rows_of(_RELOCATION, elf.read(elf.of_type(SHT_RELA)))
        pointers |= {place: address for place, address in relocations if place in pointers}
    return set(pointers.values())


def _is_arch_specific(elf: Elf) -> bool:
    """Whether a cubin is for an `a` target (sm_90a). From CUDA 13, that is attribute 9 of the section .nv.compat."""
    data = b"".join(elf.content(section).head(4096) for section in elf.named(b".nv.compat")[:1])
    return any(data[at : at + 3] == b"\x02\x09\x01" for at in range(0, len(data), 4))
