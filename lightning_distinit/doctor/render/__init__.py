"""Pure functions that render a diagnosis as text, JSON or HTML."""
