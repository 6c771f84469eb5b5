"""Plain Lightning modules and data modules. None of them imports `lit_efficient`."""
