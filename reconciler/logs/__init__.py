"""Reading the logs of a resource."""

from skyops.reconciler.logs.reader import Logs

__all__ = ["Logs"]
