"""A server of OpenAI's and Anthropic's APIs. It checks and rebuilds each request for the engine."""
