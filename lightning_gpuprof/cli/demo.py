"""``lightning-gpuprof demo``."""

import argparse
from typing import Any

from lightning_gpuprof.cli import parsing
from lightning_gpuprof.config import Options


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "demo",
        help="profile a small built-in model; needs no GPU and no network",
        description="Train a small MobileNetV2-style model on generated images, on a GPU if there is one, and print "
        "its profile.",
    )
    parser.add_argument(
        "--dirpath", default="gpuprof", metavar="DIR", help="the folder to save the profile in (default: %(default)s)"
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    Options().updated({"dirpath": arguments.dirpath})  # refuse a bad folder before the slow import
    from lightning_gpuprof.cli.demo_training import train

    train(arguments.dirpath)
    return 0
