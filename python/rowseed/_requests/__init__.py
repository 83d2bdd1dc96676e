"""A request, from its settings to its slot on a device."""
