"""Postprocessor classes, `register()`, and all else that imports OpenOOD."""
