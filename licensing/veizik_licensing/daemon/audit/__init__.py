"""Reads the audit log, as a feed for the vendor's shop and in words for a licence's owner."""
