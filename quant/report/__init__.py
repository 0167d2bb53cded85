"""One record of what was measured, shown as terminal text, JSON and an HTML page."""
