"""Keeps ranks together that use different parameters or run different units."""
