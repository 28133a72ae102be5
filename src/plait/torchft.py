"""Plait for torchft."""

from datetime import timedelta
from typing import TYPE_CHECKING

# First, since it says what to install if even PyTorch is missing.
from plait.integrations.torchft._compat import HookedWrapper, Store

# isort: split
import plait.torch
from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.integrations.torchft.calls import Calls
from plait.runtime import adapters

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Work

__all__ = ["ProcessGroupPlait"]


class ProcessGroupPlait(HookedWrapper):
    """A process group that torchft can reconfigure, to use in place of `torchft.ProcessGroupGloo`.

    `timeout` limits each reconfiguration, and how long a call may make no progress.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._plait_timeout = timeout
        self._plait_group: ProcessGroup | None = None
        self._plait_calls = Calls()
        self._plait_error: Exception | None = None

    def getBackendName(self) -> str:
        return "torchft-plait"

    def set_timeout(self, timeout: timedelta) -> None:
        """Set the timeout of later calls and reconfigurations."""
        super().set_timeout(timeout)
        self._plait_timeout = timeout
        if (group := self._plait_group) is not None:
            group.set_timeout(timeout)

    def errored(self) -> Exception | None:
        """Why the group must be reconfigured, if it was aborted or a call has failed."""
        return self._plait_error or self._plait_calls.first_error()

    def abort(self, errored: bool = True) -> None:
        """End all pending calls, here and on the peers. Any thread may call it.

        torchft passes `errored=False` before it reconfigures the group.
        """
        # Replicas come and go, so calls that a peer never matched are no failure of this process.
        with adapters.forgiving():
            if errored:
                error = self.errored() or PlaitError("the process group was aborted")
                self._plait_error = error
            elif self._plait_calls.have_succeeded():
                # An abort would also fail the sends and receives that slower peers still make.
                self.shutdown()
            self._plait_group = None
            super().abort(errored)

    def shutdown(self) -> None:
        """Finish pending collectives and sends, and leave."""
        try:
            # It stays in place meanwhile, so that another thread's `abort` can end the wait.
            if (group := self._plait_group) is not None:
                group.shutdown()
        finally:
            self._plait_group = None
            super().shutdown()

    def create_group(self, store: Store, rank: int, size: int) -> "ProcessGroup":
        self._plait_calls = Calls()
        try:
            group = plait.torch.ProcessGroupPlait(store, rank, size, self._plait_timeout)
        except Exception as error:
            self._plait_error = error
            raise
        self._plait_group, self._plait_error = group, None
        return group

    def note_call(self, work: "Work") -> None:
        self._plait_calls.add(work)

    def note_refusal(self, error: Exception) -> None:
        if isinstance(error, MismatchError | PeerLostError | StallError):
            self._plait_error = self._plait_error or error
