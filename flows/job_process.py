"""Runs one job for a worker, as `python -m prefect.engine` does, but waits for a server that is restarting."""

import runpy
from typing import Any

from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient


def outlast_restarts() -> None:
    """Make each of Prefect's clients in this process try for about a minute to reach the server.

    A client does so only once it has had an answer, and a job makes new clients all the time.
    """

    def change(client: Any) -> None:
        create = client.__init__

        def create_as_connected(self: Any, *args: Any, **kwargs: Any) -> None:
            create(self, *args, **kwargs)
            self._has_connected = True

        client.__init__ = create_as_connected

    change(PrefectHttpxAsyncClient)
    change(PrefectHttpxSyncClient)


if __name__ == "__main__":
    outlast_restarts()
    runpy.run_module("prefect.engine", run_name="__main__", alter_sys=True)
