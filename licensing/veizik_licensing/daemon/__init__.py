"""The licence service: its rules, its database and its pages."""
