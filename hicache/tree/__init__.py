"""Decides what matches, is evicted and moves. Touches no bytes."""

from hicache.tree.events import Event
from hicache.tree.hit import Hit
from hicache.tree.host_index import HostIndex
from hicache.tree.index import Index
from hicache.tree.lease import Lease
from hicache.tree.mailbox import Mailbox
from hicache.tree.step import Step
from hicache.tree.tables import PageTable

__all__ = ["Event", "Hit", "HostIndex", "Index", "Lease", "Mailbox", "PageTable", "Step"]
