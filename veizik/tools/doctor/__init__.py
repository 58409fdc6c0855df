"""Checks the install, the licence and this machine, and changes nothing."""
