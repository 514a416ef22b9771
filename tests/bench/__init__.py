"""Apiary side by side with other implementations and with the machine's limits. Start it with ./run bench."""
