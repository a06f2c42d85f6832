"""The callback for the Trainer of Hugging Face's ``transformers``."""

from lightning_distinit.integrations.transformers import PreemptionCallback

__all__ = ["PreemptionCallback"]
