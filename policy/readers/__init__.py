"""Each API, read into the one model. Readers take decoded documents, and report every problem that they meet."""
