"""`health`: judge running nodes without loading them, once or for as long as wanted."""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from efalaunch.api.variables import with_variables
from efalaunch.aws.clock import Clock
from efalaunch.model.endpoints import stand_in
from efalaunch.model.hardware import known_hardware
from efalaunch.model.health import HealthOptions, WatchOptions
from efalaunch.model.options import AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.monitor.outlets import Outlet, open_outlets
from efalaunch.monitor.result import Health
from efalaunch.monitor.sources import HostsSource, Source
from efalaunch.monitor.sweeper import FINDING_IDS, Sweeper

DEFAULT_INTERVAL = 60.0


def health(
    name: str | None = None,
    options: HealthOptions | None = None,
    *,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Health:
    """Judge our cluster of this name (or our only one), or else `hosts`. A job may be running."""
    progress = progress or Progress()
    with _opened(name, options or HealthOptions(), None, access, aws, progress) as opened:
        sweeper, publish = opened
        found = sweeper.sweep(progress)
        sweeper.save_counters()
        publish(found)
        return found


def watch_health(
    name: str | None = None,
    options: HealthOptions | None = None,
    watching: WatchOptions | None = None,
    *,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Generator[Health, None, None]:
    """Yield a sweep every `watch` seconds, each with its `changes`, until the caller stops.

    Only the first step can raise: from then on, trouble is a finding.
    """
    watching, progress = watching or WatchOptions(), progress or Progress()
    listen = None if watching.listen is None else str(watching.listen)
    with _opened(name, options or HealthOptions(), listen, access, aws, progress) as opened:
        sweeper, publish = opened
        while True:
            due = time.monotonic() + (watching.watch or DEFAULT_INTERVAL)
            found = sweeper.sweep()
            publish(found)
            yield found
            Clock().sleep(due - time.monotonic())


@contextmanager
def _opened(
    name: str | None,
    options: HealthOptions,
    listen: str | None,
    access: AccessOptions | None,
    aws: AwsOptions | None,
    progress: Progress,
) -> Iterator[tuple[Sweeper, Outlet]]:
    require(not (name and options.hosts), "A cluster's name cannot go with --hosts.", "Give one.")
    waived: list[str] = []
    if options.waive:
        # Imported here, since it loads every test of a run.
        from efalaunch.acceptance.verdict.waivers import parse_waivers

        waived = parse_waivers(options.waive, also=FINDING_IDS)
    access = with_variables(access or AccessOptions())
    with (
        open_outlets(options, listen, progress) as publish,
        closing(_source(name, options, access, aws, progress)) as source,
    ):
        yield Sweeper(source, waived), publish


def _source(
    name: str | None,
    options: HealthOptions,
    access: AccessOptions,
    aws: AwsOptions | None,
    progress: Progress,
) -> Source:
    if options.hosts is None:
        # Imported here, so that someone else's hosts need nothing of AWS.
        from efalaunch.monitor.ec2 import ClusterSource

        return ClusterSource(name, access, with_variables(aws or AwsOptions()), progress)
    hardware = known_hardware(options.type) if options.type else None
    source = HostsSource(options.hosts, hardware, access, progress)
    # No call goes to AWS, but hosts in a simulated account must not be reported as real.
    variables = ("AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL")
    source.endpoint = stand_in(next(filter(None, map(os.environ.get, variables)), ""))
    return source
