"""
What programs rely on, as text. Run this file to record it anew after an addition:

    PYTHONPATH=tests /usr/bin/python3 tests/abi/record.py
"""

from pathlib import Path

from harness import ROOT, build_path, run
from harness.rpc import pb

HERE = Path(__file__).parent
ABI_RECORD = HERE / "libverbsd.abi"
PROTOCOL_RECORD = HERE / "protocol.txt"


def library_abi():
    return run(["abidw", "--headers-dir", ROOT / "client/include", "--drop-private-types",
                "--exported-interfaces-only", "--no-corpus-path", "--no-comp-dir-path",
                "--no-show-locs", "--no-elf-needed", "--no-architecture", "--short-locs",
                "--drop-undefined-syms", "--type-id-style", "hash",
                build_path("client/lib/libverbsd.so.0", "release")]).stdout


def protocol_lines():
    """One for each field and each constant."""
    enums = list(pb.DESCRIPTOR.enum_types_by_name.values())
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        enums += message.enum_types
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.name if named else f"type-{field.type}"
            repeated = "repeated " if field.label == field.LABEL_REPEATED else ""
            choice = f" in {field.containing_oneof.name}" if field.containing_oneof else ""
            yield f"{message.name}.{field.name} = {field.number}: {repeated}{kind}{choice}"
    for enum in enums:
        for value in enum.values:
            yield f"{enum.name}.{value.name} = {value.number}"


if __name__ == "__main__":
    ABI_RECORD.write_text(library_abi())
    PROTOCOL_RECORD.write_text("".join(f"{line}\n" for line in sorted(protocol_lines())))
