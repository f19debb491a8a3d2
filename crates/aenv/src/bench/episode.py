"""One sandbox's part in `aenv bench density`: work, wait with a heartbeat, and verify once a line comes."""

import os
import select
import sys
import zlib

MIB = 1 << 20
kept = os.urandom(64 * MIB)
checksum = zlib.crc32(kept)
files = {
    f"/var/tmp/file{number}": memoryview(kept)[number * 2 * MIB :][: 8 * MIB]
    for number in range(25)
}
for name, content in files.items():
    with open(name, "wb") as output:
        output.write(content)
used = b"x" * (400 * MIB)
del used

print(end=".", flush=True)
while not select.select([sys.stdin], [], [], 1)[0]:
    print(end=".", flush=True)

for name, content in files.items():
    with open(name, "rb") as written:
        if written.read() != bytes(content):
            sys.exit(f"{name} has changed")
if zlib.crc32(kept) != checksum:
    sys.exit("the memory has changed")
