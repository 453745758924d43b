"""The AWS session that a function works in."""

from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.model.options import AwsOptions


def open_account(options: AwsOptions | None) -> Aws:
    """A session for these options, with any that are missing taken from their variables."""
    return Aws(with_variables(options or AwsOptions()))
