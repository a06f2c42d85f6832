"""Ranks, object collectives, layouts and seeds for users' scripts.

``world``, ``collectives``, ``layout`` and ``seeding`` hold the public names, and load torch only when needed.
"""
