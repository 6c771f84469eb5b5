"""Reaches into torch and Lightning: their private APIs, patches of live objects, and both Lightning packages."""
