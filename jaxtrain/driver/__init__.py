"""The host side: everything that happens between steps."""
