"""The daemon over HTTP. Routes parse, call one rule and render."""
