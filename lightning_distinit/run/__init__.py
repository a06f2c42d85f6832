"""One fit, test or hand-written loop, and how it stops. Nothing here imports a training framework."""
