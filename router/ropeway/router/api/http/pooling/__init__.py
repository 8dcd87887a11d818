"""The routes of models that embed or score: OpenAI's embeddings, and the rerank and score of Cohere and vLLM."""
