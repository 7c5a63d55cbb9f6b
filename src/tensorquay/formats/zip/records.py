"""The fixed-size records of the zip format."""

from __future__ import annotations

from struct import Struct

LOCAL_MARK = b"PK\x03\x04"
DESCRIPTOR_MARK = b"PK\x07\x08"
CENTRAL_MARK = b"PK\x01\x02"
END64_MARK = b"PK\x06\x06"
LOCATOR_MARK = b"PK\x06\x07"
END_MARK = b"PK\x05\x06"

LOCAL = Struct("<4s5H3I2H")
"""Mark, version, flags, method, time, date, CRC, both sizes, lengths of the name and the extras."""
DESCRIPTOR64 = Struct("<4sI2Q")
"""Mark, CRC, stored size, size."""
CENTRAL = Struct("<4s6H3I5H2I")
"""As `LOCAL` with a second version; then comment length, disk, two attributes, header offset."""
END64 = Struct("<4sQ2H2I4Q")
"""Mark, own size, two versions, two disks, two member counts, the directory's size and offset."""
LOCATOR = Struct("<4sIQI")
"""Mark, disk, offset of the `END64` record, number of disks."""
END = Struct("<4s4H2IH")
"""Mark, two disks, two member counts, the directory's size and offset, comment length."""
EXTRA = Struct("<2H")
"""The tag and the length of one extra field."""

STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR, UTF8_NAME = 0x1, 0x8, 0x800
ZIP64_TAG = 1
IN_ZIP64 = 0xFFFFFFFF
"""In a 32-bit field: the value is in the zip64 extra field."""
