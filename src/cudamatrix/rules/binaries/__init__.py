"""Parsers for ELF files and fatbins. They read bytes and never run them."""
