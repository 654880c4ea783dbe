"""OpenAI's Chat Completions and Completions, which the server and batch jobs share."""
