"""The front end for Accelerate, and for libraries built on it."""

from lightning_distinit.integrations.accelerate import setup

__all__ = ["setup"]
