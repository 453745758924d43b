"""Where sweeps go besides the caller: a metrics file, a port and a webhook."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from efalaunch.errors import UsageError
from efalaunch.model.health import HealthOptions
from efalaunch.model.options import require
from efalaunch.model.progress import Progress
from efalaunch.monitor.result import Health

#: How long the last posts may take, at an ordinary end and after an interrupt.
_LAST_POSTS, _LAST_POSTS_IN_HASTE = 15.0, 2.0

Outlet = Callable[[Health], None]


@contextmanager
def open_outlets(
    options: HealthOptions, listen: str | None, progress: Progress
) -> Iterator[Outlet]:
    """Mistakes are raised now. Once they are open, a failure is only a warning."""
    with ExitStack() as exits:
        outlets = []
        if options.metrics or listen is not None:
            outlets.append(exits.enter_context(_metrics(options.metrics, listen, progress)))
        if options.webhook is not None:
            outlets.append(exits.enter_context(_webhook(options.webhook, progress)))

        def publish(health: Health) -> None:
            for outlet in outlets:
                outlet(health)

        yield publish


def _writable(given: Path) -> Path:
    """The file is replaced whole, which must not happen to a link, a device or a pipe."""
    path = Path(os.path.realpath(given))
    require(
        os.access(path.parent, os.W_OK)
        and path.parent.is_dir()
        and (path.is_file() or not given.exists()),
        f"Cannot write metrics to {given}.",
        "Name an ordinary file, in a folder that exists and can be written to.",
    )
    return path


@contextmanager
def _metrics(file: Path | None, listen: str | None, progress: Progress) -> Iterator[Outlet]:
    from efalaunch.monitor.metrics import Metrics

    metrics, path, failing = Metrics(), _writable(file) if file else None, False

    def publish(health: Health) -> None:
        nonlocal failing
        metrics.health = health
        try:
            if path:
                metrics.write(path)
            failing = False
        except UsageError as error:
            if not failing:
                progress.warn(str(error))
            failing = True

    with ExitStack() as exits:
        if listen is not None:
            progress.note(f"Serving metrics at {exits.enter_context(metrics.served(listen))}")
        yield publish


@contextmanager
def _webhook(url: str, progress: Progress) -> Iterator[Outlet]:
    from efalaunch.monitor.webhook import Webhook, message

    webhook, seconds = Webhook(url, progress), _LAST_POSTS
    try:
        yield lambda health: webhook.send(message(health)) if health.changes else None
    except KeyboardInterrupt:
        seconds = _LAST_POSTS_IN_HASTE
        raise
    finally:
        webhook.close(seconds)
