"""Writes Nsight Compute reports of invented kernels, so that real ncu filters and prints them without a GPU.

The layout is "Report File Format" in ncu's Customization Guide; the field numbers are those of its extras/FileFormat.
"""

import struct
from typing import NamedTuple

from lightning_gpuprof.formats.nvtx_names import DOMAIN


class Launch(NamedTuple):
    name: str
    ranges: list  # outermost first: a name in our domain, (name, payload), or (name, payload, domain)
    metrics: dict
    process: int = 100
    thread: int = 1
    other_threads: tuple = ()  # (thread, ranges) that are open elsewhere meanwhile
    process_scope: bool = False


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(*fields):
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            value = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(value)) + value
    return encoded


def _sized(message):
    return struct.pack("<I", len(message)) + message


def _range(name, payload, number):
    value = _message((1, 0)) if payload is None else _message((1, 2), (3, payload))
    text = _message((1, 3), (2, name), (3, number))
    attributes = _message((1, 3), (2, 2), (3, _message((1, 1), (2, 0xFF2E9E44))), (4, value), (5, text))
    return _message((1, name), (2, attributes))


def _nvtx(launch):
    domains, strings, threads = ["<default domain>", DOMAIN], [], []
    for thread, ranges in sorted([(launch.thread, launch.ranges), *launch.other_threads]):
        stacks = {}
        for entry in ranges:
            name, payload, domain = (entry, None, DOMAIN) if isinstance(entry, str) else (*entry, DOMAIN)[:3]
            domains += [domain] * (domain not in domains)
            strings.append((3, _message((1, len(strings) + 1), (2, name))))
            stacks.setdefault(domains.index(domain), []).append((3, _range(name, payload, len(strings))))
        threads.append((2, _message((1, thread), *((2, _message((1, at), *stack)) for at, stack in stacks.items()))))
    named = [(1, _message((1, at), (2, name), *strings)) for at, name in enumerate(domains)]
    return _message(*named, *threads, (4, 0), (5, int(launch.process_scope)))


def write_report(path, launches):
    names = list(dict.fromkeys(name for launch in launches for name in launch.metrics))
    ones = _message((1, 1), (2, 1), (3, 1))
    session = _message((1, 100), (6, _message((1, 0), (2, "GPU"))))
    content = b"NVR\0" + _sized(_message((1, 7)))
    content += _sized(_message((3, session), (4, _message(*((1, name) for name in names))), (5, 0)))
    for number, launch in enumerate(launches):
        metrics = [_message((1, names.index(name)), (2, _message((5, it)))) for name, it in launch.metrics.items()]
        result = _message(
            *((1, launch.thread), (2, number), (3, 1), (4, number)),
            *((field, launch.name) for field in (5, 6, 7)),
            *((8, 3), (9, ones), (10, ones), (11, ones)),
            *((13, metric) for metric in metrics),
            *((15, b""), (21, _nvtx(launch)), (22, 1), (23, 7)),
        )
        process = _message((1, launch.process), (2, "localhost"), (3, "python"))
        content += _sized(_message((2, 1), (5, len(result) + 4), (6, process))) + _sized(result)
    with open(path, "wb") as file:
        file.write(content)
