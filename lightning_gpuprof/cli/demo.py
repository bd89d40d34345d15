"""``lightning-gpuprof demo``."""

import argparse
from typing import Any

from lightning_gpuprof.config import Options


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "demo", help="profile a MobileNetV2-style model on generated data; needs no network and no GPU"
    )
    parser.add_argument("--dirpath", default="gpuprof", metavar="DIR", help="where to save (default: %(default)s)")
    return parser


def run(arguments: argparse.Namespace) -> int:
    Options().updated({"dirpath": arguments.dirpath})  # refuse a bad folder before the slow import
    from lightning_gpuprof.cli.demo_training import train

    train(arguments.dirpath)
    return 0
