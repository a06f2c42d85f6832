"""Finds ranks that disagree. It knows no Trainer, runs no collective, and never waits for another rank."""
