"""`gpumodel lab` and `gpumodel app`: the notebooks and the explorer, in a browser."""

from __future__ import annotations

import argparse
from pathlib import Path

from gpumodel.cli import options


def register(commands: options.Commands) -> None:
    lab = commands.add_parser("lab", help="open the notebooks in JupyterLab")
    lab.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("gpumodel-notebooks"),
        help="where your copies are kept; files already there are never overwritten (default: %(default)s)",
    )
    lab.set_defaults(run=_lab)
    app = commands.add_parser("app", help="open the explorer as a web page, with no code")
    app.add_argument("scenario", nargs="?", metavar="SCENARIO", help="a scenario that the app saved, to start from")
    app.add_argument("--rig", metavar="FILE", help="a rig.json from `gpumodel rig`")
    app.set_defaults(run=_app)
    for parser in (lab, app):
        parser.add_argument("--port", type=int, help="the port on 127.0.0.1 (default: a free one)")
        parser.add_argument("--no-browser", action="store_true", help="print the address instead of opening it")


def _lab(args: argparse.Namespace) -> int:
    from gpumodel.views import launch

    return launch.lab(args.folder.expanduser(), args.port, browser=not args.no_browser)


def _app(args: argparse.Namespace) -> int:
    from gpumodel.views import launch

    return launch.app(args.port, browser=not args.no_browser, code=launch.app_code(args.scenario, args.rig))
