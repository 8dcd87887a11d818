"""Drivers: one request, sent in a server's own protocol. Timing and checking are left to the caller."""

from ropeway.loadtest.drivers.contract import Driver, Embedded, Inputs, OnOutput, Request, RequestFailed, Usage

__all__ = ["Driver", "Embedded", "Inputs", "OnOutput", "Request", "RequestFailed", "Usage"]
