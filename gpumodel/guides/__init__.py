"""Checking what buying guides and data sheets claim."""
