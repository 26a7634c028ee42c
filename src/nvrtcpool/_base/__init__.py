"""What every layer needs: the machine's errors and limits, files, text, and threads."""
