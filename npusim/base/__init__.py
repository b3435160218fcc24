"""What every layer needs: errors, the stated limits, and reading and writing users' files."""
