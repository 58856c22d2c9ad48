"""The program: command line, agent, sources and lab."""
