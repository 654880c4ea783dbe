"""The OpenAI request and response shapes, which the server and batch jobs share."""
