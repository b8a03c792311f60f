"""`gpumodel hosts`."""

from __future__ import annotations

import argparse

from gpumodel.analysis.host_catalogue import host_records, hosts_text
from gpumodel.cli import options


def register(commands: options.Commands) -> None:
    hosts = commands.add_parser("hosts", help="list the machines whose bus bandwidth has been measured")
    hosts.add_argument("--gpu", metavar="NAME", help="only those with this card, such as 4090 or 8x4090")
    options.add_json(hosts)
    hosts.set_defaults(run=_hosts)


def _hosts(args: argparse.Namespace) -> int:
    if args.json:
        options.print_json(host_records(args.gpu))
    else:
        print(hosts_text(args.gpu))
    return 0
