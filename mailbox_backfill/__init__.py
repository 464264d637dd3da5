"""Send years of exported mail to Hermes: nothing lost, nothing billed twice."""
