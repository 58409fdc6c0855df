"""Each API's requests and replies.

OpenAI's Responses, Anthropic's Messages and Ollama's API are translated to chat requests. Only
such a body's structure is checked here, and every other rule is the chat request's.
"""
