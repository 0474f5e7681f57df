"""`server` and `worker`, which run until they are stopped."""

import argparse
import os
from collections.abc import Callable
from urllib.parse import urlsplit

from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.tables import print_line
from trainprint.core.errors import UsageError
from trainprint.core.node_names import local_node_name

_WEBHOOK = "TRAINPRINT_WEBHOOK"


def register(commands: Commands) -> None:
    server = add_command(commands, "server", _server, "Serve the fleet's pages, and Prefect's server and UI.")
    server.add_argument("overrides", nargs="*", metavar="alert.webhook=URL", help=f"where alerts go (or ${_WEBHOOK})")
    add_listening_arguments(server)
    worker = add_command(commands, "worker", _worker, "Join this node to the server, and run what it is given.")
    worker.add_argument(
        "overrides", nargs="*", metavar="node=NAME", help="default: the scheduler's name, else the host name"
    )
    add_server_argument(worker)


def add_server_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", metavar="URL", help="default: $PREFECT_API_URL, else http://127.0.0.1:4200")


def add_listening_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs $PREFECT_API_AUTH_STRING")
    parser.add_argument("--port", type=int, default=4200, help="default: 4200; 0 takes a free one")
    parser.add_argument("--database", metavar="URL", help="postgresql://USER@HOST/DATABASE (default: SQLite)")


def webhook_url(overrides: list[str]) -> tuple[str | None, list[str]]:
    """Return the webhook's URL, which no message may show, and the other overrides."""
    from trainprint.fleet.options import split_off

    own, others = split_off(overrides, "alert")
    if unknown := own.keys() - {"webhook"}:
        raise UsageError(f"there is no setting 'alert.{min(unknown)}'. Did you mean 'alert.webhook'?")
    # Taken out, so that no training script inherits it.
    inherited = os.environ.pop(_WEBHOOK, None)
    url = own.get("webhook", inherited)
    try:
        is_url = not url or (urlsplit(url).scheme in ("http", "https") and bool(urlsplit(url).hostname))
    except ValueError:
        is_url = False
    if not is_url:
        raise UsageError("alert.webhook must be an http:// or https:// URL")
    return url, others


def read_webhook(overrides: list[str]) -> tuple[Callable[[], None], list[str]]:
    """Return a function that sets the server's webhook, and the other overrides."""
    url, others = webhook_url(overrides)

    def set_it() -> None:
        from trainprint.flows import alerts, pools

        if url or others != overrides:
            with pools.client() as api:
                alerts.set_webhook(api, url)

    return set_it, others


def serve(args: argparse.Namespace, node: str | None, prepare: Callable[[], None]) -> int:
    """Run the server and one worker: that of `node`, or with None the one that directs scheduled fleet runs."""
    from trainprint.flows.connection import connect
    from trainprint.flows.server import Server
    from trainprint.report import addresses
    from trainprint.store.store import Store

    store = Store(args.store).location
    with Server.for_a_fleet(args.host, args.port, args.database, store) as server:
        server.wait_until_ready()
        url = connect(server.api_url)
        from trainprint.flows import pools
        from trainprint.tasks.pages import Pages, publish_pages

        publish_pages(Pages(server.public_url, store))
        prepare()
        places = {"url": url, "api_url": server.api_url, "pages": url + addresses.fleet()}
        words = (
            f"Serving on {args.host}:{server.port}. The nodes of the store '{store}' are at {places['pages']}, "
            f"and Prefect's UI is at {url}. Ctrl-C stops it."
        )
        pools.work(node, lambda: _say(args, places, words), server.has_ended)
    return 0


def _server(args: argparse.Namespace) -> int:
    set_webhook, others = read_webhook(args.overrides)
    if others:
        raise UsageError(f"server takes alert.webhook, and no '{others[0].partition('=')[0]}'")
    return serve(args, None, set_webhook)


def _worker(args: argparse.Namespace) -> int:
    from trainprint.fleet.hostlist import require_worker_name
    from trainprint.flows.connection import connect

    if others := [word for word in args.overrides if not word.startswith("node=")]:
        raise UsageError(f"worker takes node=NAME, and no '{others[0].partition('=')[0]}'. Jobs bring their settings.")
    node = require_worker_name(args.overrides[-1].removeprefix("node=") if args.overrides else local_node_name())
    url = connect(args.server)
    from trainprint.flows import pools

    pools.work(node, lambda: _say(args, {"node": node, "url": url}, f"{node} has joined {url}. Ctrl-C stops it."))
    return 0


def _say(args: argparse.Namespace, document: dict[str, str], words: str) -> None:
    emit(args, document, lambda screen: print_line(screen, words))
    if args.json:
        # The flow runs inherit standard output, and the one document is out.
        os.dup2(2, 1)
