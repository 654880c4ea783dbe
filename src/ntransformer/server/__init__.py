"""OpenAI's and Anthropic's APIs over HTTP, and a chat page."""
