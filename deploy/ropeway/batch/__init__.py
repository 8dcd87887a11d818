"""Internal: reads a batch file in ropeway's format or OpenAI's, answers its rows and writes the results."""
