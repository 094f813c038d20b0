"""A lesion's mask: its compact form, its PNG and its measures."""
