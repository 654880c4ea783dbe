"""The OpenAI API over HTTP, and a chat page."""
