"""Where models come from: paths, the Hugging Face Hub and Ollama."""
