"""The command line of the Python fuzzer."""

import argparse
import importlib
import logging
import os
import sys
import tempfile
import warnings

import torch

import dimwise.torch
from support import python_programs
from support.python_programs.campaign import Campaign, draw_runnable_program
from support.python_programs.generator import KINDS
from support.python_programs.routes import ROUTES

LIBRARIES = {"onnx": ["onnxscript"], "executorch": ["executorch.exir"]}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=python_programs.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=KINDS,
        default=KINDS,
        help="the kinds of program to draw; `sizes` has only branches on sizes (default: all)",
    )
    parser.add_argument(
        "--source", action="store_true", help="print each program's file instead of testing it"
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"count must be at least 1, got {options.count}")
    return options


def preload_modules(route):
    """Imports what exporting and `route` need, so that no forked worker spends time on it."""
    for name in LIBRARIES.get(route, []):
        importlib.import_module(name)
    with dimwise.torch.enabled():
        pass
    torch.export.export(torch.nn.ReLU(), (torch.ones(2),)).run_decompositions()


def main():
    options = parse_arguments()
    seeds = range(options.first_seed, options.first_seed + options.count)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as directory:
        if options.source:
            for seed in seeds:
                print(
                    draw_runnable_program(seed, options.kinds, options.route, directory)[0].source
                )
            return False
        preload_modules(options.route)
        campaign, fault_count = Campaign(options.route, directory, options.kinds), 0
        for fault in campaign.find_faults(seeds):
            print(f"FAULT in {fault}", flush=True)
            fault_count += 1
    print(campaign.format_summary())
    seconds = sum(os.times()[:4]) / options.count
    print(f"{options.route}: {fault_count} faults, {seconds:.2f} CPU seconds per seed")
    return bool(fault_count)


if __name__ == "__main__":
    sys.exit(main())
