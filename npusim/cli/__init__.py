"""The npusim command."""
